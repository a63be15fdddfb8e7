"""The tensors of an adapter that PEFT wrote, under the names and in the shapes that we write."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from litlora.adapters.peft_names import PREFIX
from litlora.adapters.targets import adaptable_paths
from litlora.checkpoint.folder import Checkpoint
from litlora.checkpoint.tensors import StoredTensor
from litlora.model.config import ExpertsConfig, LoRAConfig

_STACKED_A = re.compile(r".*\.layers\.(\d+)\.(?:mlp\.)?experts(?:\.base_layer)?\.lora_A\.weight")
_ROUTER = re.compile(r".*\.layers\.(\d+)\.mlp\.gate((?:\.lora_[AB])?\.weight)")
FACTOR = re.compile(rf"{re.escape(PREFIX)}(.*)\.lora_(?:embedding_)?([AB])(?:\.weight)?")
_ALL = slice(None)


@dataclass(frozen=True)
class TensorSlice:
    """A part of a stored matrix, times `factor` and padded with zeros to `shape`."""

    stored: StoredTensor
    index: tuple[slice, slice]
    shape: tuple[int, int]
    factor: float = 1

    @property
    def name(self) -> str:
        return self.stored.name

    def read(self) -> Tensor:
        values = self.stored.read(*self.index)
        values = values if self.factor == 1 else values.float() * self.factor
        return F.pad(values, (0, self.shape[1] - values.shape[1], 0, self.shape[0] - len(values)))

    def rows(self, start: int, stop: int) -> Tensor:
        return self.read()[start:stop]


AdapterTensor = StoredTensor | TensorSlice


def doubles_only_gate_up(config: Mapping[str, Any]) -> bool:
    """Asked for the experts' gate and up projections, PEFT gives the two one adapter of twice the rank and alpha."""
    patterns = [(config.get("rank_pattern"), config.get("r")), (config.get("alpha_pattern"), config.get("lora_alpha"))]
    return not config.get("use_rslora") and all(
        isinstance(value, int | float) and pattern == {r".*\.gate_up_proj": 2 * value} for pattern, value in patterns
    )


def with_one_rank(
    tensors: Mapping[str, StoredTensor], config: Mapping[str, Any], settings: LoRAConfig
) -> tuple[dict[str, AdapterTensor], LoRAConfig]:
    """The same adapter without `rank_pattern` and `alpha_pattern`: each module's own scale goes into its B."""
    ranks, alphas = (
        {re.compile(rf"(.*\.)?({pattern})"): value for pattern, value in (config.get(key) or {}).items()}
        for key in ("rank_pattern", "alpha_pattern")
    )
    found: dict[str, AdapterTensor] = dict(tensors)
    common = replace(settings, rank=max([settings.rank, *map(int, ranks.values())]))
    for key, tensor in tensors.items() if ranks or alphas else ():
        if factor := FACTOR.fullmatch(key):
            rank, alpha = (
                next((value for pattern, value in values.items() if pattern.fullmatch(factor[1])), default)
                for values, default in ((ranks, settings.rank), (alphas, settings.alpha))
            )
            (rows, columns), is_a = tensor.shape, factor[2] == "A"
            if rank != (rows if is_a else columns):  # Such as experts that are stacked
                raise ValueError(f"{key} is not of rank {rank}")
            shape = (common.rank, columns) if is_a else (rows, common.rank)
            scale = replace(settings, rank=int(rank), alpha=alpha).scale / common.scale
            found[key] = TensorSlice(tensor, (_ALL, _ALL), shape, 1 if is_a else scale)
    return found, common


def in_our_names(tensors: Mapping[str, AdapterTensor], checkpoint: Checkpoint, rank: int) -> dict[str, AdapterTensor]:
    """Transformers 4 and text-only models name modules differently, and version 5 stacks a block's experts."""
    named = {_loaded_name(key, checkpoint): tensor for key, tensor in tensors.items()}
    named = _without_untrained_extras(named, checkpoint)
    if (experts := checkpoint.config.experts) is None:
        return named
    for key in list(named):
        if router := _ROUTER.fullmatch(key):
            named[PREFIX + checkpoint.peft_module(f"blocks.{router[1]}.router") + router[2]] = named.pop(key)
        elif stacked := _STACKED_A.fullmatch(key):
            pair = (key, key.replace(".lora_A.", ".lora_B."))
            a, b = map(named.get, pair)
            if pieces := dict(_by_expert(a, b, int(stacked[1]), checkpoint, experts, rank)):
                del named[pair[0]], named[pair[1]]
                named |= pieces
    return {key: _padded_to_rank(key, tensor, rank) for key, tensor in named.items()}


def _loaded_name(key: str, checkpoint: Checkpoint) -> str:
    if not key.startswith(PREFIX):
        return key
    return PREFIX + checkpoint.family.loaded_name(checkpoint.stored_name(key.removeprefix(PREFIX)))


def _without_untrained_extras(named: dict[str, AdapterTensor], checkpoint: Checkpoint) -> dict[str, AdapterTensor]:
    """The usual target names also pick layers that text never reaches, such as a vision tower's. Their B stays zero."""
    own = adaptable_paths(checkpoint)
    untrained = {
        key.removesuffix("B.weight")
        for key, tensor in named.items()
        if key.endswith(".lora_B.weight")
        and key.removeprefix(PREFIX).removesuffix(".lora_B.weight") not in own
        and not (".experts." in key or _ROUTER.fullmatch(key) or tensor.read().any())
    }
    return {key: tensor for key, tensor in named.items() if key.rpartition("lora_")[0] + "lora_" not in untrained}


def _by_expert(
    a: AdapterTensor | None,
    b: AdapterTensor | None,
    block: int,
    checkpoint: Checkpoint,
    experts: ExpertsConfig,
    rank: int,
) -> Iterator[tuple[str, TensorSlice]]:
    """A is (experts * r, in), expert by expert. B is (out, r * experts), with the experts' columns interleaved."""
    if not (isinstance(a, StoredTensor) and isinstance(b, StoredTensor) and len(a.shape) == len(b.shape) == 2):
        return
    (stacked, inputs), width, own_rank = a.shape, checkpoint.config.width, a.shape[0] // experts.count
    gate_up = ("gate_up",) if checkpoint.stacks_experts else ("gate", "up")
    kinds = {(width, 2 * experts.width): gate_up, (experts.width, width): ("down",)}.get((inputs, b.shape[0]), ())
    if not stacked == b.shape[1] == own_rank * experts.count or own_rank > rank:
        return
    for place, kind in enumerate(kinds):
        rows = b.shape[0] // len(kinds)
        for e in range(experts.count):
            module = PREFIX + checkpoint.peft_module(f"blocks.{block}.experts", f"expert_{kind}.{e}")
            of_a = (slice(e * own_rank, (e + 1) * own_rank), _ALL)
            of_b = (slice(place * rows, (place + 1) * rows), slice(e, None, experts.count))
            yield f"{module}.lora_A.weight", TensorSlice(a, of_a, (rank, inputs))
            yield f"{module}.lora_B.weight", TensorSlice(b, of_b, (rows, rank))


def _padded_to_rank(key: str, tensor: AdapterTensor, rank: int) -> AdapterTensor:
    """Beside a doubled `gate_up_proj`, the other adapters get the same rank."""
    if isinstance(tensor, StoredTensor) and len(tensor.shape) == 2:
        rows, columns = tensor.shape
        if key.endswith(".lora_A.weight") and 2 * rows == rank:
            return TensorSlice(tensor, (_ALL, _ALL), (rank, columns))
        if key.endswith(".lora_B.weight") and 2 * columns == rank:
            return TensorSlice(tensor, (_ALL, _ALL), (rows, rank))
    return tensor
