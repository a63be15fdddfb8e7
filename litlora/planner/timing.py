"""An estimate of a step's time, for any sharding, activation checkpointing and micro-batches."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import nn

from litlora.data.batches import Shape
from litlora.model.config import AttentionConfig, DeltaNetConfig, MixerConfig
from litlora.model.gpt import GPT
from litlora.model.lora import LoRALinear, linear_layers
from litlora.model.transforms import ActivationPolicy
from litlora.parallel.fsdp import Sharding
from litlora.planner.hardware import GIB, Hardware
from litlora.planner.memory import MemoryModel
from litlora.planner.sampling import SamplingCache, SamplingMemory
from litlora.planner.speeds import Speeds
from litlora.planner.workload import Step, Workload

Cost = NDArray[np.float64]  # Seconds: the device's for a micro-batch, for each token and for each target; the host's
PolicyOf = Callable[[int, int], ActivationPolicy]  # Given a stage and a micro-batch's tokens

EIGHT_BIT_SPEED = 1.6  # Of the matmuls, over 16 bits
_ATTENTION_SPEED, _SCAN_SPEED, _ADAPTER_SPEED = 0.35, 0.15, 0.4  # Of a large matmul's
_DEQUANTISING_BYTES = {"cpu": 24, "gpu": 4}  # What a value costs beyond being read, as bytes of elementwise ops
_COMPILED_BYTES, _COMPILED_OPS = 0.35, 0.5  # Of those that the trace counts
# The host's time, in bare ops: for a traced op with the Python around it, and for an FSDP unit's hooks in one pass
_OP, _ALL_GATHER, _HOOKS, _REDUCE_SCATTER, _SEND = 3, 180, 30, 200, 30
_FSDP_COPIES = {
    "cpu": 16,
    "gpu": 3,
}  # Bytes read and written for each that is all-gathered. A CPU also faults pages in.
_SKEW = {"cpu": 6e-3, "gpu": 0}  # Seconds. A CPU's collective blocks until the slowest rank and its threads get there.
_UNHIDDEN = 0.1  # Of what a GPU overlaps
_OPTIMIZER_BYTES = 4  # Read and written for each byte of trained weights, gradients and state
_SPECTRAL_BYTES, _SPECTRAL_FLOPS = 120, 45  # More, for each value of an adapter. The second grows with its rank.


class TimeModel:
    """A CPU does one thing after the other. A GPU takes the longest of its kernels, its host and its link."""

    def __init__(
        self,
        model: GPT,
        memory: MemoryModel,
        sampling: SamplingMemory,
        hardware: Hardware,
        compiled: bool,
        workload: Workload,
    ) -> None:
        self._sampling, self._workload = sampling, workload
        self._model, self._memory, self._hardware, self._compiled = model, memory, hardware, compiled
        self._speeds: Speeds = hardware.speeds_for(model.dtypes.weights)
        self._device = "cpu" if hardware.device_type == "cpu" else "gpu"
        self._mean_keys = functools.cache(functools.partial(_mean_keys, workload.train.lengths))
        self._block_costs = functools.cache(self._find_block_costs)

    def step_seconds(
        self,
        sharding: Sharding,
        steps: Sequence[Step],
        policy_of: PolicyOf,
        graphed: bool,
        cache: SamplingCache | None = None,
    ) -> float:
        """The mean over these steps."""
        at_once = (cache or self._sampling.cache(sharding, self._hardware.limit_bytes / GIB)).answers
        passes = functools.cache(functools.partial(self._passes, sharding))
        run = self._pipelined_seconds if sharding.stages else self._accumulating_seconds
        slowest = [
            max(
                run(sharding, own, policy_of, passes, graphed) + self._preparing_seconds(sharding, own, at_once)
                for own in step
            )
            for step in steps
        ]
        last = max(self._optimizer_seconds(sharding, stage) for stage in range(sharding.stage_count))
        return sum(slowest) / len(steps) + last

    def stage_seconds(
        self, sharding: Sharding, stage: int, policy: ActivationPolicy, shape: Shape, graphed: bool = False
    ) -> float:
        """For one micro-batch's forward and backward pass."""
        return self._seconds(np.add(*self._passes(sharding, stage, policy)), shape, graphed)

    def _preparing_seconds(self, sharding: Sharding, shapes: Sequence[Shape], at_once: int) -> float:
        """The forward passes that an objective adds: those of its reference model, and sampling."""
        workload = self._workload
        if not (workload.extra_forward_passes or workload.new_tokens):
            return 0.0
        speeds, weights, policy = self._speeds, self._memory.sharding_bytes(sharding), ActivationPolicy()
        cost = sum(self._passes(sharding, stage, policy)[0] for stage in range(sharding.stage_count))
        cost = cost - self._head_cost / 2  # Without its gradient
        gathered = weights.gathered(policy, first=False)  # For both passes
        fetching = gathered.received / self._link(sharding.shard_ranks) + gathered.number / speeds.collectives
        fetching = (fetching + weights.copied_per_micro_batch / speeds.offload) / 2
        whole = sum(self._seconds(cost, shape, False, fetching) for shape in shapes) / sharding.stage_count
        answers = sum(shape.segments for shape in shapes)
        rounds = -(-answers // at_once) if at_once else 0
        decoding = rounds * self._seconds(cost, Shape(at_once, at_once), sharding.holds_all_weights, fetching)
        return workload.extra_forward_passes * whole + workload.new_tokens * decoding

    def _accumulating_seconds(
        self, sharding: Sharding, shapes: Sequence[Shape], policy_of: PolicyOf, passes: Callable, graphed: bool
    ) -> float:
        weights, speeds, total = self._memory.sharding_bytes(sharding), self._speeds, 0.0
        for index, shape in enumerate(shapes):
            policy = policy_of(0, shape.tokens)
            gathered = weights.gathered(policy, first=index == 0)
            waiting = (gathered.received + weights.reduce_scattered) / self._link(sharding.shard_ranks)
            waiting += weights.between_replicas / self._replica_link(sharding)
            waiting += (gathered.number + weights.reduce_scatters) * (1 / speeds.collectives + _SKEW[self._device])
            copying = _FSDP_COPIES[self._device] * gathered.size / speeds.memory
            hooks = _ALL_GATHER * gathered.number + _REDUCE_SCATTER * weights.reduce_scatters + _HOOKS * weights.hooks
            offloading = weights.copied_per_micro_batch + self._offloaded_bytes(policy, shape.tokens)
            overlaps = sharding.prefetch, sharding.prefetches_offloaded(len(self._model.blocks))
            transfers = list(zip((waiting, offloading / speeds.offload), overlaps, strict=True))
            exposed = copying + sum(seconds for seconds, overlapped in transfers if not overlapped)
            cost = np.add(*passes(0, policy)) + np.array([exposed, 0, 0, hooks / speeds.host_ops])
            total += self._seconds(cost, shape, graphed, sum(seconds for seconds, hidden in transfers if hidden))
        return total

    def _pipelined_seconds(
        self, sharding: Sharding, shapes: Sequence[Shape], policy_of: PolicyOf, passes: Callable, graphed: bool
    ) -> float:
        """Plays through the 1F1B schedule. A stage computes nothing while it receives."""
        count, speeds = sharding.stage_count, self._speeds
        latency = 1 / speeds.collectives + _SEND / speeds.host_ops
        wires = [self._memory.carry_bytes(sum(sharding.stages[:n])) / self._link(count) for n in range(1, count)]
        clocks, ends = [0.0] * count, dict[tuple[int, int, int], float]()

        def run(stage: int, index: int, backward: int) -> None:
            shape, source = shapes[index], stage + (1 if backward else -1)
            policy = policy_of(stage, shape.tokens)
            if 0 <= source < count:
                arrival = latency + wires[min(stage, source)] * shape.tokens
                clocks[stage] = max(clocks[stage], ends[source, index, backward]) + arrival
            offloading = self._offloaded_bytes(policy, shape.tokens) / 2 / speeds.offload
            clocks[stage] += self._seconds(passes(stage, policy)[backward], shape, graphed, offloading)
            ends[stage, index, backward] = clocks[stage]

        # In each round, a stage runs the forward pass that is as far ahead as the stages after it, then a backward one.
        for index in range(1 - count, len(shapes)):
            for stage in range(count):
                if 0 <= (ahead := index + count - 1 - stage) < len(shapes):
                    run(stage, ahead, 0)
            for stage in reversed(range(count)) if index >= 0 else ():
                run(stage, index, 1)
        return max(clocks)

    def _optimizer_seconds(self, sharding: Sharding, stage: int) -> float:
        weights, speeds = self._memory.sharding_bytes(sharding, stage), self._speeds
        stepping = _OPTIMIZER_BYTES * weights.trained / speeds.memory
        if self._memory.spectral:  # Every rank steps whole adapters.
            values = weights.trained_alone / 4 * (sharding.shard_ranks if sharding.shards_adapters else 1)
            stepping += values * (
                _SPECTRAL_BYTES / speeds.memory + _SPECTRAL_FLOPS * self._model.lora.rank / speeds.flops
            )
        if sharding.stages:
            return stepping + weights.all_reduced / self._replica_link(sharding)
        # With sharded adapters, it is their shards that are joined.
        among = sharding.shard_ranks if sharding.shards_adapters else self._hardware.ranks
        return stepping + weights.all_reduced / self._link(among)

    def _seconds(self, cost: Cost, shape: Shape, graphed: bool, transfers: float = 0.0) -> float:
        fixed, per_token, per_target, host = cost.tolist()
        parts = fixed + per_token * shape.tokens + per_target * shape.targets, 0.0 if graphed else host, transfers
        return sum(parts) if self._device == "cpu" else (1 - _UNHIDDEN) * max(parts) + _UNHIDDEN * sum(parts)

    def _link(self, ranks: int) -> float:
        """Among so many neighbouring ranks."""
        in_one_machine = self._hardware.ranks // self._hardware.nodes % ranks == 0
        return self._speeds.link if in_one_machine else self._speeds.network

    def _replica_link(self, sharding: Sharding) -> float:
        """Each shard or stage has an all-reduce of its own, and those of one machine share its network."""
        hardware = self._hardware
        sharing = min(sharding.shard_ranks, hardware.ranks // hardware.nodes) if hardware.nodes > 1 else 1
        return self._link(hardware.ranks) / sharing

    def _offloaded_bytes(self, policy: ActivationPolicy, tokens: int) -> int:
        return 2 * policy.offloaded_blocks * self._memory.residual_bytes * tokens

    def _passes(self, sharding: Sharding, stage: int, policy: ActivationPolicy) -> tuple[Cost, Cost]:
        """A stage's forward and backward pass."""
        forward, backward, again = self._block_costs(self._compiled and not sharding.hooks_linear_layers)
        own, trained = self._memory.own_blocks(sharding, stage), self._memory.trained_blocks(sharding, stage)
        recomputed = again[trained.start : trained.start + policy.recomputed_blocks].sum(0)
        head = self._head_cost if stage == sharding.stage_count - 1 else 0
        back = backward[trained.start : trained.stop].sum(0) + recomputed * (2 if policy.mlp_tile else 1)
        return forward[own.start : own.stop].sum(0) + head, back

    @functools.cached_property
    def _head_cost(self) -> Cost:
        """The loss finds its gradient in the forward pass."""
        head, speeds = self._model.head, self._speeds
        matmuls, size = 2 + head.weight.requires_grad, head.dtype.itemsize
        per_target = matmuls * 2 * head.weight.numel() / speeds.flops + 4 * len(head.weight) * size / speeds.memory
        return np.array([matmuls * head.weight.numel() * size / speeds.weights, 0, per_target, 0])

    def _find_block_costs(self, compiled: bool) -> Cost:  # (3, blocks, 4): forward, backward and recomputation
        speeds, by_block = self._speeds, []
        share = np.array([0, _COMPILED_BYTES, 0, _COMPILED_OPS]) if compiled else 1
        for index, trace in enumerate(self._memory.traces):
            block = self._model.block(index)
            layers = linear_layers(block)
            mixing = np.array([0, self._mixer_flops(block.config.mixer) / speeds.flops, 0, 0])
            rest = [
                share * np.array([0, work.bytes_per_token / speeds.memory, 0, _OP * work.ops / speeds.host_ops])
                for work in (trace.forward_work, trace.backward_work)
            ]
            forward = rest[0] + mixing + sum(self._matmul_cost(layer) for layer in layers)
            backward = rest[1] + 2.5 * mixing + sum(self._matmul_cost(layer, backward=True) for layer in layers)
            unread = sum(self._matmul_cost(layer) for layer in layers if layer.ends_block)
            by_block.append([forward, backward, forward - unread])
        return np.array(by_block).swapaxes(0, 1)

    def _matmul_cost(self, layer: LoRALinear, backward: bool = False) -> Cost:
        speeds, values = self._speeds, layer.inputs * len(layer.weight)
        rate = speeds.flops * (EIGHT_BIT_SPEED if layer.arithmetic in ("int8", "fp8") else 1)
        fixed = (values * layer.dtype.itemsize if layer.quant_format else layer.weight.nbytes) / speeds.weights
        fixed += values * _DEQUANTISING_BYTES[self._device] / speeds.memory if layer.quant_format else 0
        frozen = np.array([fixed, 2 * layer.inputs * layer.active_outputs / rate, 0, 0])
        if layer.weight.requires_grad:
            return frozen * (1 + backward)
        if not layer.adapted:
            return frozen
        # B is padded to a block-diagonal matrix. The backward pass finds A's and B's gradients beside the input's.
        ranks = len(layer.lora_a) * layer.active_outputs / len(layer.weight)
        flops = 2 * ranks * layer.inputs + 2 * min(ranks, 3 * layer.rank) * layer.active_outputs
        return frozen + np.array([0, (1 + backward) * flops / (_ADAPTER_SPEED * speeds.flops), 0, 0])

    def _mixer_flops(self, mixer: MixerConfig) -> float:
        """A token's, in the forward pass, as if at a large matmul's rate. A convolution's are next to none."""
        if isinstance(mixer, AttentionConfig):
            return 4 * mixer.heads * mixer.head_size * self._mean_keys(mixer.window) / _ATTENTION_SPEED
        if isinstance(mixer, DeltaNetConfig):  # Reading, correcting and writing the state, and a chunk's own part
            return 10 * mixer.value_heads * mixer.key_size * mixer.value_size / _SCAN_SPEED
        return 0.0


def matmul_flops(module: nn.Module) -> int:
    """A token's, in the forward and the backward pass through frozen weights."""
    return 4 * sum(layer.inputs * layer.active_outputs for layer in linear_layers(module))


def _mean_keys(lengths: NDArray[np.int64], window: int | None) -> float:
    """That a token of these examples attends to."""
    reach = np.minimum(lengths, window or lengths).astype(float)
    return float((reach * (lengths - reach / 2)).sum() / lengths.sum())
