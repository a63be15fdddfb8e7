"""How fast a rank computes and communicates, from a short measurement at start-up."""

import itertools
import time
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace

import torch
import torch.distributed as dist

from litlora.model.gpt import GPT
from litlora.model.lora import linear_layers
from litlora.parallel.fabric import Ranks, all_gather

_SECONDS_EACH, _LEAST_CALLS, _MOST_CALLS = 0.03, 5, 40
_MOST_SIDE, _FEW_TOKENS, _MANY_TOKENS = 4096, 32, {"cpu": 256, "gpu": 2048}
_WEIGHT_BYTES = 96 * 2**20  # More than a cache holds, since a micro-batch finds no weight there
_CHAINED_OPS = 50
_FIRST_MESSAGE, _LARGEST_MESSAGE = 2**18, {"cpu": 2**24, "gpu": 2**27}


@dataclass(frozen=True)
class Speeds:
    """Each is per second, and in bytes unless it says otherwise."""

    flops: float  # Of a large matmul in the model's dtype
    weights: float  # What a matmul reads of its weight, however few its tokens
    memory: float  # What an elementwise op reads and writes
    host_ops: float  # Torch ops that Python and autograd dispatch
    offload: float  # Between the host and the device
    link: float  # What an all-gather brings each rank from the others in its machine: the bus bandwidth
    network: float  # The same among all ranks
    collectives: float  # All-gathers of next to nothing


# One core of an AMD EPYC in float32, with gloo on loopback
ASSUMED_CPU = Speeds(
    flops=9e10, weights=9e9, memory=2e10, host_ops=3e5, offload=2e10, link=9e8, network=9e8, collectives=4e3
)


def measure_device(model: GPT, device: torch.device, assumed: Speeds) -> Speeds:
    """With a matmul of the model's own width. The link stays as `assumed`."""
    layers, dtype = linear_layers(model.blocks), model.dtypes.weights
    widest = max(layers, key=lambda layer: layer.inputs * layer.active_outputs)
    shape = min(widest.active_outputs, _MOST_SIDE), min(widest.inputs, _MOST_SIDE)
    values, many = shape[0] * shape[1], _MANY_TOKENS["cpu" if device.type == "cpu" else "gpu"]
    size = values * dtype.itemsize
    count = max(1, min(_WEIGHT_BYTES, sum(layer.weight.nbytes for layer in layers)) // size)
    weights = itertools.cycle([torch.ones(shape, dtype=dtype, device=device) for _ in range(count)])

    def matmul_seconds(tokens: int) -> float:
        x, y, d_x = (torch.ones(tokens, shape[side], dtype=dtype, device=device) for side in (1, 0, 1))

        def forward_and_backward() -> None:
            torch.mm(torch.mm(x, next(weights).T, out=y), next(weights), out=d_x)

        return _seconds(forward_and_backward, device) / 2

    # Every op here writes to memory that it has already. New pages would take longer than the op, on a CPU.
    memory = 2 * size / _seconds(lambda: next(weights).neg_(), device)
    large, reading = matmul_seconds(many), size / memory
    if device.type == "cpu":  # It repacks the weight for every matmul. A GPU's small matmul would time its launch.
        small = matmul_seconds(_FEW_TOKENS)
        reading = small - (large - small) * _FEW_TOKENS / (many - _FEW_TOKENS)
        reading = min(max(reading, size / memory / 2), large / 2)  # Against noise
        large -= reading
    speeds = replace(assumed, flops=2 * many * values / large, weights=size / reading, memory=memory)
    if device.type == "cuda":
        pinned = torch.empty(shape, dtype=dtype, pin_memory=True)
        speeds = replace(speeds, offload=size / _seconds(lambda: next(weights).copy_(pinned, True), device))
    return replace(speeds, host_ops=_host_ops(device))


def measure_ranks(model: GPT, ranks: Ranks, nodes: int, assumed: Speeds) -> Speeds:
    """Every rank must call this, and all get the slowest one's figures."""
    ranks.barrier()  # Ranks that share cores or a bus are timed together, as they will run.
    speeds = measure_device(model, ranks.device, assumed)
    if ranks.count > 1:
        link = network = _bus_bandwidth(ranks, None)
        if 1 < (per_node := ranks.count // nodes) < ranks.count:
            machines = (range(first, first + per_node) for first in range(0, ranks.count, per_node))
            link = _bus_bandwidth(ranks, ranks.subgroup(machines))
        collectives = 1 / _all_gather_seconds(ranks, None, 1)
        speeds = replace(speeds, link=link, network=network, collectives=collectives)
    return Speeds(*map(min, zip(*ranks.gather(astuple(speeds)), strict=True)))


def _host_ops(device: torch.device) -> float:
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.ones(1, device=device, requires_grad=True)

        def forward_and_backward() -> None:
            x = leaf
            for _ in range(_CHAINED_OPS):
                x = x.neg()
            x.backward()

        return 2 * _CHAINED_OPS / _seconds(forward_and_backward, device)


def _bus_bandwidth(ranks: Ranks, group: dist.ProcessGroup | None) -> float:
    """The message grows until its time is the link's and not the latency's, so a slow link takes no longer."""
    size, count = _FIRST_MESSAGE, dist.get_world_size(group)
    largest = _LARGEST_MESSAGE["cpu" if ranks.device.type == "cpu" else "gpu"]
    while (seconds := _all_gather_seconds(ranks, group, size // count)) < _SECONDS_EACH and size < largest:
        size *= 8
    return size * (1 - 1 / count) / seconds


def _all_gather_seconds(ranks: Ranks, group: dist.ProcessGroup | None, shard_bytes: int) -> float:
    """The same on every rank."""
    shard = torch.zeros(shard_bytes, dtype=torch.uint8, device=ranks.device)
    full = shard.repeat(dist.get_world_size(group))
    return max(ranks.gather(_seconds(lambda: all_gather(full, shard, group=group), ranks.device, _LEAST_CALLS)))


def _seconds(run: Callable[[], object], device: torch.device, most_calls: int = _MOST_CALLS) -> float:
    """Of the fastest call: start-up is a busy time. A GPU gets several calls at once, to hide the wait for it."""
    together, times = 1 if device.type == "cpu" else 4, list[float]()
    while len(times) <= _LEAST_CALLS or (len(times) <= most_calls and together * sum(times[1:]) < _SECONDS_EACH):
        began = time.perf_counter()
        for _ in range(together):
            run()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        times.append((time.perf_counter() - began) / together)
    return min(times[1:])  # The first warms up.
