"""Which device runs each block of a model that only predicts, and where the block's weights wait meanwhile."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from litlora.errors import OptionError
from litlora.model.cached import PASS_TOKENS, reach
from litlora.model.gpt import GPT
from litlora.model.lora import LoRALinear
from litlora.planner.hardware import GIB

_CACHED_TOKENS = 4096  # Room is kept for the cache of one sequence of this length.

Home = Literal["device", "host", "files"]
Budget = Callable[[torch.device], int]  # The bytes that may be taken on a device


@dataclass(frozen=True)
class Place:
    device: torch.device
    home: Home = "device"  # Away from the device, the weights are brought to it for each pass


@dataclass(frozen=True)
class Placement:
    device: torch.device  # Holds whatever is in no unit, and takes the inputs
    places: dict[str, Place]  # By the name of a unit: a block, or an untied embedding or head
    cached_tokens: int  # How many the memory that is left can hold, over all sequences

    @property
    def is_whole(self) -> bool:
        return set(self.places.values()) == {Place(self.device)}

    def describe(self) -> str:
        words = {"host": "streamed from host memory", "files": "streamed from the checkpoint's files"}
        blocks = (place for name, place in self.places.items() if name.startswith("blocks."))
        counts = Counter(words.get(place.home) or f"on {place.device}" for place in blocks)
        return "Blocks: " + ", ".join(f"{count} {where}" for where, count in counts.items())


def units_of(model: GPT) -> dict[str, nn.Module]:
    """A tied head is also read as the embedding, outside its own forward pass, so it stays on the device."""
    ends = {} if model.embedding is None else {"embedding": model.embedding, "head": model.head}
    return {f"blocks.{index}": block for index, block in enumerate(model.blocks)} | ends


def place(
    model: GPT, devices: Sequence[torch.device], budget: Budget, host_budget: int, spread: bool, stream: bool
) -> Placement:
    """On as few of the devices as hold the model, or with `spread` on all."""
    budget = functools.cache(budget)  # Asking a GPU takes some of its memory, so only those that are needed are asked.
    for count in [len(devices)] if spread else range(1, len(devices) + 1):
        if not stream and (whole := _fill(model, devices[:count], budget, None)):
            return whole
    used = devices if spread or not stream else devices[:1]
    if streamed := _fill(model, used, budget, 0 if stream else host_budget, keep=not stream):
        return streamed
    least = _fixed_bytes(model) + max(map(_frozen_bytes, units_of(model).values())) + _working_bytes(model, used[0])
    least += len(model.blocks) * _cache_bytes(model) * _cached_tokens(model)
    raise OptionError(
        f"Even with its layers streamed, this model needs {least / GIB:.3g} GiB on a device, and there are "
        f"{min(map(budget, used)) / GIB:.3g} GiB. Raise memory_limit, free some memory or use a 16-bit precision."
    )


def _fill(
    model: GPT, devices: Sequence[torch.device], budget: Budget, host: int | None, keep: bool = True
) -> Placement | None:
    """Blocks are dealt in order, by the devices' room. With a `host` budget, what a device can't keep is streamed."""
    sizes = {name: _frozen_bytes(unit) for name, unit in units_of(model).items()}
    passing = 0 if host is None else max(sizes.values())
    rooms = {device: budget(device) - _working_bytes(model, device) - passing for device in devices}
    rooms[devices[0]] -= _fixed_bytes(model)
    blocks = [name for name in sizes if name.startswith("blocks.")]
    owners = {name: devices[0] for name in sizes if name not in blocks}
    spare = rooms | {devices[0]: rooms[devices[0]] - sum(sizes[name] for name in owners)}
    hands = dict.fromkeys(devices, 0)
    for _ in blocks:
        hands[max(devices, key=lambda device: spare[device] / (hands[device] + 1))] += 1
    owners |= zip(blocks, (device for device in devices for _ in range(hands[device])), strict=True)

    per_token = {device: hands[device] * _cache_bytes(model) for device in devices}
    rooms = {device: rooms[device] - per_token[device] * _cached_tokens(model) for device in devices}
    if min(rooms.values()) < 0:
        return None
    places = {}
    for name, device in owners.items():
        if keep and sizes[name] <= rooms[device]:
            places[name] = Place(device)
            rooms[device] -= sizes[name]
        elif host is None:
            return None
        elif sizes[name] <= host:
            places[name], host = Place(device, "host"), host - sizes[name]
        else:
            places[name] = Place(device, "files")
    more = min(rooms[device] // per_token[device] for device in devices if per_token[device])
    return Placement(devices[0], places, _cached_tokens(model) + more)


def _frozen_bytes(module: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters() if not parameter.requires_grad)


def _fixed_bytes(model: GPT) -> int:
    """What is in no unit, and the adapters with their matrices as they are multiplied."""
    adapters = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    return _frozen_bytes(model) - sum(map(_frozen_bytes, units_of(model).values())) + 3 * adapters


def _working_bytes(model: GPT, device: torch.device) -> int:
    """A block's activations over a full pass, or the logits of one, whichever is more."""
    config, size = model.config, model.dtypes.weights.itemsize
    block = 4 * config.mlp_width * size + 6 * config.width * 4
    unpacking = max(layer.workspace_bytes(device.type) for layer in model.modules() if isinstance(layer, LoRALinear))
    return unpacking + min(PASS_TOKENS, reach(config)) * max(block, config.vocab_size * size)


def _cache_bytes(model: GPT) -> int:
    """Of one token in one block."""
    return 2 * model.config.kv_heads * model.config.head_size * model.dtypes.weights.itemsize


def _cached_tokens(model: GPT) -> int:
    return min(_CACHED_TOKENS, reach(model.config))
