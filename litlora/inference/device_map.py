"""A model's frozen weights at inference: which device has each block, and one copy that all its adapters share.

The device map is made of units. A unit is a block, or an untied embedding or head. One that does not fit on a device is
offloaded to the CPU or left on disk, and is copied to the device for each forward pass.
"""

import contextlib
import functools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from litlora.adapters.folding import fold
from litlora.adapters.peft import StoredAdapter
from litlora.batch import Batch
from litlora.checkpoint.folder import WeightedCheckpoint
from litlora.errors import OptionError
from litlora.generation.engine import FORWARD_TOKENS, max_length
from litlora.model.adapted import AdaptedModel
from litlora.model.config import Dtypes, LoRAConfig
from litlora.model.gpt import GPT
from litlora.model.layers import Embedding
from litlora.model.lora import LoRALinear, linear_layers
from litlora.model.transforms import offload_table, wrap_forward
from litlora.parallel.shards import fill_frozen
from litlora.planner.hardware import GIB

_CACHED_TOKENS = 4096  # Memory is reserved for the KV cache of one sequence of this length.
_CPU = torch.device("cpu")

Budget = Callable[[torch.device], int]  # The bytes that may be taken on a device


@dataclass(frozen=True)
class Place:
    """Where one unit runs."""

    device: torch.device
    offload: Literal["cpu", "disk"] | None = None  # Where the weights are between forward passes, if not on the device


@dataclass(frozen=True)
class DeviceMap:
    device: torch.device  # Holds whatever is in no unit, and takes the inputs
    places: dict[str, Place]  # By unit
    cached_tokens: int  # The KV cache that fits in the remaining memory, over all sequences
    state_tokens: int = 0  # What each sequence's recurrent states take of that
    lookups_on_cpu: bool = False  # The tables of per-layer embeddings stay there, and only their rows are copied

    @property
    def is_on_one_device(self) -> bool:
        return set(self.places.values()) == {Place(self.device)} and not self.lookups_on_cpu

    def describe(self) -> str:
        words = {None: "", "cpu": "offloaded to the CPU", "disk": "read from disk for each forward pass"}
        blocks = (place for name, place in self.places.items() if name.startswith("blocks."))
        counts = Counter(words[place.offload] or f"on {place.device}" for place in blocks)
        lookups = ". Per-layer embeddings stay on the CPU" * self.lookups_on_cpu
        return "Layers: " + ", ".join(f"{count} {where}" for where, count in counts.items()) + lookups


def choose_device_map(
    model: GPT, devices: Sequence[torch.device], budget: Budget, host_budget: int, spread: bool, stream: bool
) -> DeviceMap:
    """On as few of the devices as hold the model, or with `spread` on all."""
    budget = functools.cache(budget)  # Querying a GPU takes some of its memory, so each is queried on demand.
    movable = 0 if devices[0].type == "cpu" else sum(map(_frozen_bytes, _lookup_tables(model).values()))

    def fill(count: int, moved: int, host: int | None) -> DeviceMap | None:
        found = _fill(model, devices[:count], lambda d: budget(d) + moved * (d == devices[0]), host, keep=not stream)
        return found and replace(found, lookups_on_cpu=moved > 0)

    # Per-layer embeddings are the first to leave, since a token reads only a few of their rows.
    for moved in () if stream else dict.fromkeys((0, movable)):
        for count in [len(devices)] if spread else range(1, len(devices) + 1):
            if resident := fill(count, moved, None):
                return resident
    used = devices if spread or not stream else devices[:1]
    if offloaded := fill(len(used), movable, 0 if stream else max(0, host_budget - movable)):
        return offloaded
    least = _fixed_bytes(model) + max(map(_frozen_bytes, _units(model).values())) + _working_bytes(model, used[0])
    token, state = model.cache_bytes(range(len(model.blocks)))
    least += token * _cached_tokens(model) + state - movable
    raise OptionError(
        f"Even with its layers offloaded, this model needs {least / GIB:.3g} GiB on a device, and there are "
        f"{min(map(budget, used)) / GIB:.3g} GiB. Raise --memory_limit, free some memory or use a 16-bit precision."
    )


class ModelValues(NamedTuple):
    """The tensors that belong to one model, and are not shared."""

    adapters: Mapping[str, Tensor]
    checkpoint: WeightedCheckpoint | None = None  # The base checkpoint, with the changes that the adapter makes


def empty_model(
    base: WeightedCheckpoint, adapter: StoredAdapter | None, dtypes: Dtypes, quantize: str | None
) -> tuple[GPT, ModelValues]:
    if adapter is None:
        return base.empty_model(LoRAConfig(), dtypes, quantize), ModelValues({})
    rest, checkpoint = fold(adapter, base)
    model = checkpoint.empty_model(rest.lora_config(checkpoint), dtypes, quantize)
    values = ModelValues(rest.values(model, checkpoint), checkpoint)
    adapter.require_base(base)
    return model, values


class SharedWeights:
    """One copy of a checkpoint's frozen weights, for the base model and any adapted ones."""

    def __init__(
        self, checkpoint: WeightedCheckpoint, dtypes: Dtypes, quantize: str | None, device_map: DeviceMap
    ) -> None:
        self._dtypes, self._quantize = dtypes, quantize
        self._decoder: GPT | None = None
        self.checkpoint, self.device_map = checkpoint, device_map
        self.released = False
        self._shared: dict[tuple[str, Place], Tensor] = {}
        self._tables: dict[str, Tensor] = {}  # The lookup tables of quantised layers, which load with their weights
        self._models: weakref.WeakSet[AdaptedModel] = weakref.WeakSet()

    def attach(self, like: GPT, values: ModelValues) -> AdaptedModel:
        """The decoder on these weights, switched to the adapter of `like`, which is a model on the meta device.

        An adapter that rewrites frozen weights gets a decoder of its own, which shares all the others.
        """
        checkpoint = values.checkpoint or self.checkpoint
        if checkpoint.changed or checkpoint.config != self.checkpoint.config:
            decoder = self._load(checkpoint)
        else:
            decoder = self._decoder = self._decoder or self._load(self.checkpoint)

        def value(name: str) -> Tensor:
            return values.adapters[name].to(self._place_of(decoder, name)[1].device, torch.float32)

        model = AdaptedModel.of(decoder, like, value)
        self._models.add(model)
        return model

    def _load(self, checkpoint: WeightedCheckpoint) -> GPT:
        """Weights are read as they are first needed."""
        model = checkpoint.empty_model(LoRAConfig(), self._dtypes, self._quantize)
        own = {name for name, stack in checkpoint.stored_shapes(model) if checkpoint.changed & stack.keys()}
        offloaded: dict[str, list[str]] = {unit: [] for unit in _units(model)}
        unread, on_cpu = [], _lookup_tables(model) if self.device_map.lookups_on_cpu else {}
        for table in on_cpu.values():
            offload_table(table)
        for name, parameter in list(model.named_parameters()):
            unit, place = self._place_of(model, name)
            place = Place(_CPU) if name.rpartition(".")[0] in on_cpu else place
            if place.offload:
                offloaded[unit].append(name)
            if place.offload == "disk":
                continue
            shared = {} if name in own else self._shared
            if (name, place) not in shared:
                shared[name, place] = torch.empty_like(parameter, device=_CPU if place.offload else place.device)
                unread.append(name)
            _set_parameter(model, name, shared[name, place])
        for name, buffer in model.named_buffers():
            if not buffer.is_meta:
                path, _, leaf = name.rpartition(".")
                setattr(model.get_submodule(path), leaf, buffer.to(self._place_of(model, name)[1].device))
        fill_frozen(model, checkpoint, set(unread))
        self._share_tables(model)
        if not self.device_map.is_on_one_device:
            self._wrap_forwards(model, checkpoint, offloaded)
        return model

    def release(self) -> None:
        """Free the weights, also those of models that someone still refers to."""
        self.released = True
        self._shared.clear()
        self._tables.clear()
        for model in self._models:
            model.release()
            model.decoder.to_empty(device="meta")

    def _share_tables(self, model: GPT) -> None:
        for name, layer in model.named_modules():
            place = self._place_of(model, name)[1]
            if isinstance(layer, LoRALinear) and layer.tables is not None and place.offload != "disk":
                layer.tables = self._tables[name] = self._tables.get(name, layer.tables).to(place.device)

    def _place_of(self, model: GPT, name: str) -> tuple[str, Place]:
        parts = name.split(".")
        unit = ".".join(parts[: 2 if parts[0] == "blocks" else 1])
        # The device map may have been made for a model whose adapter unties the head.
        is_tied = unit == "head" and model.embedding is None
        return unit, (None if is_tied else self.device_map.places.get(unit)) or Place(self.device_map.device)

    def _wrap_forwards(self, model: GPT, checkpoint: WeightedCheckpoint, offloaded: dict[str, list[str]]) -> None:
        mover = _InputMover()

        def run(forward: Callable[..., Tensor], place: Place, names: list[str], *inputs: Any) -> Tensor:
            # Triton launches its kernels on the current device, wherever their tensors are.
            current = torch.cuda.device(place.device) if place.device.type == "cuda" else contextlib.nullcontext()
            with current, self._on_device(model, checkpoint, names, place):
                return forward(*(mover.to(value, place.device) for value in inputs))

        for unit in (*offloaded, "norm"):
            module, place = model.get_submodule(unit), self._place_of(model, unit)[1]
            wrap_forward(module, run, place, offloaded.get(unit, []))

    @contextlib.contextmanager
    def _on_device(self, model: GPT, checkpoint: WeightedCheckpoint, names: list[str], place: Place) -> Iterator[None]:
        originals = {name: model.get_parameter(name) for name in names}
        try:
            for name, tensor in originals.items():
                moved = torch.empty_like(tensor, device=place.device) if tensor.is_meta else tensor.to(place.device)
                _set_parameter(model, name, moved)
            if place.offload == "disk":
                fill_frozen(model, checkpoint, names)
            yield
        finally:
            for name, tensor in originals.items():
                _set_parameter(model, name, tensor)


class _InputMover:
    """Copies a batch once for each device, not for each block, so that they share its attention masks too."""

    def __init__(self) -> None:
        self._last: dict[torch.device, tuple[Batch, Batch]] = {}

    def to(self, value: Any, device: torch.device) -> Any:
        if isinstance(value, Tensor):
            return value.to(device)
        if not isinstance(value, Batch):
            return value
        if device not in self._last or self._last[device][0] is not value:
            moved: dict[str, Any] = {name: tensor.to(device) for name, tensor in value.tensors().items()}
            self._last[device] = value, replace(value, masks={}, **moved)
        return self._last[device][1]


def _units(model: GPT) -> dict[str, nn.Module]:
    """A tied head is also read as the embedding, outside its own forward pass, so it stays on the device."""
    ends = {} if model.embedding is None else {"embedding": model.embedding, "head": model.head}
    return {f"blocks.{index}": block for index, block in enumerate(model.blocks)} | ends


def _lookup_tables(model: GPT) -> dict[str, Embedding]:
    modules = () if model.layer_inputs is None else model.layer_inputs.named_modules(prefix="layer_inputs")
    return {name: module for name, module in modules if isinstance(module, Embedding)}


def _fill(
    model: GPT, devices: Sequence[torch.device], budget: Budget, host: int | None, keep: bool = True
) -> DeviceMap | None:
    """Assign blocks in order, in proportion to free memory. With a `host` budget, offload those that don't fit."""
    sizes = {name: _frozen_bytes(unit) for name, unit in _units(model).items()}
    staging = 0 if host is None else max(sizes.values())
    budgets = {device: budget(device) - _working_bytes(model, device) - staging for device in devices}
    budgets[devices[0]] -= _fixed_bytes(model)
    blocks = [name for name in sizes if name.startswith("blocks.")]
    owners = {name: devices[0] for name in sizes if name not in blocks}
    free = budgets | {devices[0]: budgets[devices[0]] - sum(sizes[name] for name in owners)}
    counts = dict.fromkeys(devices, 0)
    for _ in blocks:
        counts[max(devices, key=lambda device: free[device] / (counts[device] + 1))] += 1
    owners |= zip(blocks, (device for device in devices for _ in range(counts[device])), strict=True)

    caches = {d: model.cache_bytes((i for i, name in enumerate(blocks) if owners[name] == d)) for d in devices}
    # A state counts as the tokens that take as much memory. With no KV cache beside it, it stands for a whole sequence.
    per_token = {device: token or math.ceil(state / _cached_tokens(model)) for device, (token, state) in caches.items()}
    state_tokens = max(math.ceil(state / per_token[device]) if state else 0 for device, (_, state) in caches.items())
    reserved = _cached_tokens(model) + state_tokens
    budgets = {device: budgets[device] - per_token[device] * reserved for device in devices}
    if min(budgets.values()) < 0:
        return None
    places = {}
    for name, device in owners.items():
        if keep and sizes[name] <= budgets[device]:
            places[name] = Place(device)
            budgets[device] -= sizes[name]
        elif host is None:
            return None
        elif sizes[name] <= host:
            places[name], host = Place(device, "cpu"), host - sizes[name]
        else:
            places[name] = Place(device, "disk")
    more = min(budgets[device] // per_token[device] for device in devices if per_token[device])
    return DeviceMap(devices[0], places, reserved + more, state_tokens)


def _frozen_bytes(module: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters() if not parameter.requires_grad)


def _fixed_bytes(model: GPT) -> int:
    """What is in no unit, and the adapters with the copies of them that the matmuls use."""
    adapters = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    return _frozen_bytes(model) - sum(map(_frozen_bytes, _units(model).values())) + 3 * adapters


def _working_bytes(model: GPT, device: torch.device) -> int:
    """A block's activations or the logits in the largest forward pass, whichever is more."""
    config, size = model.config, model.dtypes.weights.itemsize
    block = 4 * max(each.mlp_width for each in config.blocks) * size + 6 * config.width * 4
    workspace = max(layer.workspace_bytes(device.type) for layer in linear_layers(model))
    return workspace + min(FORWARD_TOKENS, max_length(config)) * max(block, config.vocab_size * size)


def _cached_tokens(model: GPT) -> int:
    return min(_CACHED_TOKENS, max_length(model.config))


def _set_parameter(model: nn.Module, name: str, tensor: Tensor) -> None:
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    setattr(module, leaf, nn.Parameter(tensor, requires_grad=getattr(module, leaf).requires_grad))
