"""A rank's rows of each parameter: finding them, filling them and gathering them."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from litlora.checkpoint.folder import READ_ELEMENTS, WeightedCheckpoint
from litlora.checkpoint.weights import StoredTensor
from litlora.model.gpt import GPT
from litlora.model.lora import LoRALinear


def local(tensor: Tensor) -> Tensor:
    """The part that this rank holds, sharing its memory."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def _first_row(tensor: Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 0
    return tensor.device_mesh.get_local_rank() * math.ceil(len(tensor) / tensor.device_mesh.size())


def load_frozen(model: GPT, checkpoint: WeightedCheckpoint, device: torch.device) -> None:
    """Give a model on the meta device its memory, and read only this rank's rows of the frozen weights into it."""
    tables = dict(model.angles.named_buffers())
    model.to_empty(device=device)
    for name, table in tables.items():
        model.angles.get_buffer(name).copy_(table)
    for name, stack in checkpoint.stored_parameters(model):
        parameter, module = model.get_parameter(name), model.get_submodule(name.rpartition(".")[0])
        shard, first = local(parameter), _first_row(parameter)
        pack = module.pack if isinstance(module, LoRALinear) and parameter is module.weight else lambda rows: rows
        for stored in stack:
            for place, rows in _overlap(stored, first, len(shard)):
                shard[place].copy_(pack(rows.to(device)))
            first -= stored.shape[0]


def _overlap(stored: StoredTensor, first: int, count: int) -> Iterator[tuple[slice, Tensor]]:
    """Those of the `count` rows from `first` that `stored` has, in pieces. `first` may lie outside it."""
    end, step = min(first + count, stored.shape[0]), max(1, READ_ELEMENTS // math.prod(stored.shape[1:]))
    for start in range(max(first, 0), end, step):
        stop = min(start + step, end)
        yield slice(start - first, stop - first), stored.rows(start, stop)


def initialise_adapters(model: GPT, seed: int) -> None:
    for name, layer in model.adapted_layers().items():
        assign(layer, layer.initial_values(seed, name))


def assign(module: torch.nn.Module, values: Mapping[str, Tensor]) -> None:
    """Set parameters and buffers, by name, from whole tensors."""
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    for name, value in values.items():
        fill(tensors[name], value)


def fill(tensor: Tensor, value: Tensor) -> None:
    """Set this rank's part from the whole value."""
    shard, first = local(tensor), _first_row(tensor)
    shard.copy_(value[first : first + len(shard)] if shard.dim() else value)


def whole(tensor: Tensor) -> Tensor:
    """Every rank must call this."""
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def gather_adapters(model: GPT) -> dict[str, Tensor]:
    """Whole adapters on the CPU, by parameter name. Every rank must call this."""
    return {name: whole(parameter).cpu() for name, parameter in model.named_parameters() if parameter.requires_grad}
