"""A rank's shard of each parameter, which is a run of its rows: loading it, setting it and all-gathering it."""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from litlora.checkpoint.folder import READ_ELEMENTS, WeightedCheckpoint
from litlora.checkpoint.quantised.scheme import PackedTensor
from litlora.checkpoint.storage import Weight
from litlora.model.gpt import GPT
from litlora.model.lora import LoRALinear
from litlora.ops.row_norms import row_norms

OnLoaded = Callable[[int, int], None]  # Given the bytes that are filled, and those in all
_HELD_ELSEWHERE = "held_by_another_stage"


def local(tensor: Tensor) -> Tensor:
    """The shard that this rank holds, sharing its memory."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def load_frozen(
    model: GPT,
    checkpoint: WeightedCheckpoint,
    device: torch.device,
    on_loaded: OnLoaded | None = None,
    loaded: Mapping[str, Tensor] = {},
) -> None:
    """Give a model on the meta device its memory, and read only this rank's rows of the frozen weights into it.

    It shares those that are `loaded` already, from `frozen_tensors` of a model with the same sharding.
    """
    own = dict(model.named_parameters()) | dict(model.named_buffers())
    shared: dict[Tensor, Tensor] = {own[name]: tensor for name, tensor in loaded.items()}
    if shared:
        model._apply(lambda tensor: shared.get(tensor, tensor))
    allocate(model, device)
    names = {name for name, parameter in model.named_parameters() if not parameter.is_meta} - loaded.keys()
    fill_frozen(model, checkpoint, names, on_loaded)


def frozen_tensors(model: GPT, device: torch.device) -> dict[str, Tensor]:
    """Those on the device. Weights that are offloaded are left out, since a new model pins its own memory for them."""
    frozen: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if not p.requires_grad}
    frozen |= {name: buffer for name, buffer in model.named_buffers() if name.endswith(".tables")}
    return {name: tensor.detach() for name, tensor in frozen.items() if tensor.device.type == device.type}


def leave_on_meta(tensors: Iterable[Tensor]) -> None:
    """Another stage of the pipeline holds these, so this rank never allocates, reads or initialises them."""
    for tensor in tensors:
        setattr(tensor, _HELD_ELSEWHERE, True)


def allocate(model: GPT, device: torch.device) -> None:
    """Unlike `to_empty`, this leaves alone what has memory already: rotary tables, and weights offloaded to the CPU."""
    model._apply(lambda t: torch.empty_like(t, device=device) if t.is_meta and not hasattr(t, _HELD_ELSEWHERE) else t)
    model.angles.to(device)
    if model.tokens is not None:
        model.tokens.ids = model.tokens.ids.to(device)


def fill_frozen(
    model: GPT, checkpoint: WeightedCheckpoint, names: Container[str] | None = None, on_loaded: OnLoaded | None = None
) -> None:
    """Read the named frozen parameters, or all, which have their memory. A weight's `tables` are made with it."""
    stacks = {name: stack for name, stack in checkpoint.stored_parameters(model) if names is None or name in names}
    done, total = 0, sum(local(model.get_parameter(name)).nbytes for name in stacks)
    for name, stack in stacks.items():
        parameter, module = model.get_parameter(name), model.get_submodule(name.rpartition(".")[0])
        layer = module if isinstance(module, LoRALinear) and parameter is module.weight else None
        shard, first = local(parameter), first_row(parameter)
        for part, stored in enumerate(stack):
            for start, stop in _overlap(stored, first, len(shard)):
                shard[start - first : stop - first].copy_(_read_rows(layer, stored, part, start, stop, shard.device))
            first -= stored.shape[0]
        if layer is not None and layer.tables is not None:
            tables = torch.stack([stored.table() for stored in stack if isinstance(stored, PackedTensor)])
            # They stay on the device even if the weight is offloaded to the CPU.
            layer.tables = tables.to(shard.device if layer.tables.is_meta else layer.tables.device)
        done += shard.nbytes
        if on_loaded is not None:
            on_loaded(done, total)


def initialise_adapters(model: GPT, seed: int) -> None:
    """So that they change nothing yet. The frozen weights must be loaded, and every rank must call this."""
    for name, layer in model.adapted_layers().items():
        if layer.lora_a.is_meta:
            continue
        assign(layer, layer.initial_values(seed, name))
        if layer.magnitude is not None:
            fill(layer.magnitude, layer.adapted_rows(_frozen_row_norms(layer)))


def assign(module: torch.nn.Module, values: Mapping[str, Tensor]) -> None:
    """Set parameters and buffers, by name, from unsharded tensors."""
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    for name, value in values.items():
        fill(tensors[name], value)


def fill(tensor: Tensor, value: Tensor) -> None:
    """Set this rank's shard from the unsharded value."""
    shard, first = local(tensor), first_row(tensor)
    shard.copy_(value[first : first + len(shard)] if shard.dim() else value)


def full_tensor(tensor: Tensor) -> Tensor:
    """The unsharded value, by an all-gather. Every rank must call this."""
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def first_row(tensor: Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 0
    mesh = tensor.device_mesh
    return mesh.get_local_rank(mesh.ndim - 1) * math.ceil(len(tensor) / mesh.shape[-1])


def _overlap(stored: Weight, first: int, count: int) -> Iterator[tuple[int, int]]:
    """Those of the `count` rows from `first` that `stored` has, in pieces. `first` may lie outside it."""
    end, step = min(first + count, stored.shape[0]), max(1, READ_ELEMENTS // math.prod(stored.shape[1:]))
    return ((start, min(start + step, end)) for start in range(max(first, 0), end, step))


def _read_rows(
    layer: LoRALinear | None, stored: Weight, part: int, start: int, stop: int, device: torch.device
) -> Tensor:
    if layer is not None and layer.quant_format is not None and isinstance(stored, PackedTensor):
        return stored.packed_rows(start, stop, part, device)
    rows = stored.rows(start, stop).to(device)
    return rows if layer is None else layer.pack(rows)


def _frozen_row_norms(layer: LoRALinear) -> Tensor:  # (out,)
    rows = local(layer.weight)
    lora_a, lora_b = (rows.new_zeros(shape, dtype=layer.dtype) for shape in ((1, layer.inputs), (len(rows), 1)))
    tables = None if layer.tables is None else layer.tables.to(rows.device)  # The weight may be offloaded to the CPU.
    norms = row_norms(rows, lora_a, lora_b, layer.arithmetic, tables)
    if not isinstance(layer.weight, DTensor):
        return norms
    mesh, placements = layer.weight.device_mesh, layer.weight.placements
    return full_tensor(DTensor.from_local(norms, mesh, placements, shape=layer.weight.shape[:1], stride=(1,)))
