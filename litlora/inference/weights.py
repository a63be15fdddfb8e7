"""One copy of a checkpoint's frozen weights, which the base model and any adapted ones share."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from litlora.batch import Batch
from litlora.checkpoint.folder import WeightedCheckpoint
from litlora.inference.placement import Place, Placement
from litlora.model.gpt import GPT
from litlora.model.lora import LoRALinear
from litlora.parallel.shards import assign, fill_frozen

_HOST = torch.device("cpu")
_OF_THE_ADAPTER_ALONE = ("_up", "_gain")  # Methods of a layer whose results no token changes


class SharedWeights:
    def __init__(self, checkpoint: WeightedCheckpoint, placement: Placement) -> None:
        self.checkpoint, self.placement = checkpoint, placement
        self.released = False
        self._kept: dict[str, Tensor] = {}
        self._tables: dict[str, Tensor] = {}  # Of quantised layers, which come with their weights
        self._models: weakref.WeakSet[GPT] = weakref.WeakSet()

    def attach(self, model: GPT, adapters: Mapping[str, Tensor]) -> GPT:
        """Make a model on the meta device run on these weights, which are read as they are first needed."""
        self._models.add(model)
        streamed: dict[str, list[str]] = {unit: [] for unit in self.placement.places}
        unread = []
        for name, parameter in list(model.named_parameters()):
            unit, place = self._place_of(name)
            if parameter.requires_grad:
                _put(model, name, torch.empty_like(parameter, device=place.device))
                continue
            if place.home != "device":
                streamed[unit].append(name)
            if place.home == "files":
                continue
            if name not in self._kept:
                self._kept[name] = torch.empty_like(parameter, device=place.device if place.home == "device" else _HOST)
                unread.append(name)
            _put(model, name, self._kept[name])
        for name, buffer in model.named_buffers():
            if not buffer.is_meta:
                path, _, leaf = name.rpartition(".")
                setattr(model.get_submodule(path), leaf, buffer.to(self._place_of(name)[1].device))
        fill_frozen(model, self.checkpoint, set(unread))
        self._share_tables(model)
        assign(model, adapters)
        for layer in model.adapted_layers().values():
            # Made once, not for each token.
            _put(layer, "lora_a", layer.lora_a.detach().to(layer.dtype))
            for method in _OF_THE_ADAPTER_ALONE:
                setattr(layer, method, functools.cache(torch.no_grad()(getattr(layer, method))))
        if not self.placement.is_whole:
            self._route(model, streamed)
        return model

    def release(self) -> None:
        """Also from the models that someone still refers to."""
        self.released = True
        self._kept.clear()
        self._tables.clear()
        for model in self._models:
            for layer in model.adapted_layers().values():
                for method in _OF_THE_ADAPTER_ALONE:
                    vars(layer).pop(method, None)
            model.to_empty(device="meta")

    def _share_tables(self, model: GPT) -> None:
        for name, layer in model.named_modules():
            place = self._place_of(name)[1]
            if isinstance(layer, LoRALinear) and layer.tables is not None and place.home != "files":
                layer.tables = self._tables[name] = self._tables.get(name, layer.tables).to(place.device)

    def _place_of(self, name: str) -> tuple[str, Place]:
        parts = name.split(".")
        unit = ".".join(parts[: 2 if parts[0] == "blocks" else 1])
        return unit, self.placement.places.get(unit, Place(self.placement.device))

    def _route(self, model: GPT, streamed: dict[str, list[str]]) -> None:
        mover = _Mover()

        def run(forward: Callable[..., Tensor], place: Place, names: list[str], *inputs: Any) -> Tensor:
            # Triton launches its kernels on the current device, wherever their tensors are.
            current = torch.cuda.device(place.device) if place.device.type == "cuda" else contextlib.nullcontext()
            with current, self._brought(model, names, place):
                return forward(*(mover.to(value, place.device) for value in inputs))

        for unit, place in (self.placement.places | {"norm": Place(self.placement.device)}).items():
            module = model.get_submodule(unit)
            module.forward = functools.partial(run, module.forward, place, streamed.get(unit, []))

    @contextlib.contextmanager
    def _brought(self, model: GPT, names: list[str], place: Place) -> Iterator[None]:
        waiting = {name: model.get_parameter(name) for name in names}
        try:
            for name, tensor in waiting.items():
                brought = torch.empty_like(tensor, device=place.device) if tensor.is_meta else tensor.to(place.device)
                _put(model, name, brought)
            if place.home == "files":
                fill_frozen(model, self.checkpoint, names)
            yield
        finally:
            for name, tensor in waiting.items():
                _put(model, name, tensor)


class _Mover:
    """Copies a pass's batch once for each device, not for each block, so that they share its attention masks too."""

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


def _put(model: nn.Module, name: str, tensor: Tensor) -> None:
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    setattr(module, leaf, nn.Parameter(tensor, requires_grad=getattr(module, leaf).requires_grad))
