"""A block's experts, which files hold one by one or stacked, as the tensors of each expert that the model asks for.

Expert 3's share of `experts.gate_up_proj` is called `experts.3.gate_up_proj.weight` here, and is (out, in).
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from litlora.checkpoint.quantised.scheme import PackedTensor
from litlora.checkpoint.tensors import StoredTensor, Transposed
from litlora.errors import CheckpointError

_STACKED = re.compile(r"(?P<experts>.*\.experts)\.(?P<projection>gate_up_proj|down_proj)(?:_(?P<piece>\w+))?")
_PIECES = {None: "weight", "scale_inv": "weight_scale_inv"}  # The others keep their names.
_LISTED = re.compile(r"\.experts\.(gate_up_proj|down_proj)s\.(\d+)\.")
_GATE = re.compile(r"(.*\.experts\.\d+)\.gate_proj\.(weight|bias)")
OF_ONE_EXPERT = re.compile(
    r"(?P<experts>.*\.experts)\.(?P<expert>\d+)\.(?P<projection>gate_up_proj|down_proj)\.(?P<kind>weight|bias)"
)


def usual_name(name: str) -> str:
    """Unsloth's 4-bit gpt-oss has a list of modules for each projection, and a module within its router."""
    return _LISTED.sub(r".experts.\2.\1.", name).replace(".router.linear.", ".router.")


def unstacked(tensors: Mapping[str, StoredTensor], gate_apart: bool) -> dict[str, StoredTensor]:
    """Quantised stacks too, as every format has the experts along the first axis of all its tensors."""
    found: dict[str, StoredTensor] = {}
    for name, tensor in tensors.items():
        if (stack := _STACKED.fullmatch(name)) and tensor.shape:
            found |= {part.name: part for part in _by_expert(tensor, stack, gate_apart)}
        else:
            found[name] = tensor
    return found


def _by_expert(tensor: StoredTensor, stack: re.Match[str], gate_apart: bool) -> Iterator[StoredTensor]:
    count, shape, piece = tensor.shape[0], tensor.shape[1:], _PIECES.get(stack["piece"], stack["piece"])
    names = ("gate_proj", "up_proj") if gate_apart and stack["projection"] == "gate_up_proj" else (stack["projection"],)
    is_halved = len(names) == 2 and shape[:1] > (1,)  # Otherwise gate and up share one scale.
    shape = (shape[0] // 2, *shape[1:]) if is_halved else shape
    for expert in range(count):
        for place, name in enumerate(names):
            index = 2 * expert + place if is_halved else expert
            yield tensor.part(f"{stack['experts']}.{expert}.{name}.{piece}", shape, index)


def oriented(tensors: Mapping[str, StoredTensor], width: int, expert_width: int, transposed: bool) -> dict[str, Any]:
    """As in Transformers, the shape says whether a stack is (experts, in, out). The family decides for a square."""
    shapes = {"gate_up_proj": (2 * expert_width, width), "down_proj": (width, expert_width)}
    found: dict[str, Any] = dict(tensors)
    for name, weight in tensors.items():
        if weight.whole and (expert := OF_ONE_EXPERT.fullmatch(name)):
            outputs, inputs = shapes[expert["projection"]]
            if weight.shape == (inputs, outputs) and (transposed or inputs != outputs):
                found |= {key: Transposed(tensors[key]) for key in (name, f"{name}_scale_inv") if key in tensors}
    return found


def is_stored_transposed(weight: Any) -> bool:
    return isinstance(weight.pieces.get("weight") if isinstance(weight, PackedTensor) else weight, Transposed)


def with_gate_and_up_joined(weights: Mapping[str, Any], prefix: str, interleaved: bool) -> dict[str, Any]:
    """For a family that has one module for both, from a file that has two. Only names with this prefix change."""
    found = dict(weights)
    for match in filter(None, map(_GATE.fullmatch, weights)):
        names = [f"{match[1]}.{projection}.{match[2]}" for projection in ("gate_proj", "up_proj", "gate_up_proj")]
        gate, up = weights[names[0]], weights.get(names[1])
        if match[1].startswith(prefix) and up is not None and up.shape == gate.shape and gate.is_float and up.is_float:
            del found[names[0]], found[names[1]]
            joined = found[names[2]] = Joined(names[2], gate, up, interleaved)
            if isinstance(gate, PackedTensor) and isinstance(up, PackedTensor) and gate.quant == up.quant:
                found[names[2]] = _JoinedPacked(joined.name, joined.shape[0], gate.quant, joined.pieces, joined)
    return found


@dataclass(frozen=True)
class Joined:
    name: str
    gate: Any
    up: Any
    interleaved: bool  # Their rows take turns

    dtype, is_float = "F32", True

    @property
    def shape(self) -> tuple[int, ...]:
        return 2 * self.gate.shape[0], *self.gate.shape[1:]

    @property
    def pieces(self) -> dict[str, StoredTensor]:
        return {piece.name: piece for half in (self.gate, self.up) for piece in stored_pieces(half)}

    def rows(self, start: int, stop: int) -> Tensor:
        return self.joined(start, stop, lambda half, first, end: half.rows(first, end))

    def joined(self, start: int, stop: int, read: Callable[[Any, int, int], Tensor]) -> Tensor:
        stop, count = min(stop, self.shape[0]), self.gate.shape[0]
        if self.interleaved:
            pairs = torch.stack([read(half, start // 2, -(-stop // 2)) for half in (self.gate, self.up)], 1)
            return pairs.flatten(0, 1)[start % 2 : start % 2 + stop - start]
        spans = (self.gate, start, min(stop, count)), (self.up, max(start - count, 0), stop - count)
        return torch.cat([read(half, first, end) for half, first, end in spans if first < end])


@dataclass(frozen=True)
class _JoinedPacked(PackedTensor):
    halves: Joined

    def packed_rows(self, start: int, stop: int, table: int, device: torch.device) -> Tensor:
        return self.halves.joined(start, stop, lambda half, first, end: half.packed_rows(first, end, table, device))

    def table(self) -> Tensor:
        table: Tensor = self.halves.gate.table()
        if not torch.equal(table, self.halves.up.table()):
            raise CheckpointError(
                f"The gate and up projections of {self.name} are quantised in different orders, which litlora can't "
                "hold as one layer. Use the unquantised model with --quantize nf4."
            )
        return table


def stored_pieces(weight: Any) -> list[StoredTensor]:
    """The tensors in the files that a weight is read from."""
    if isinstance(weight, PackedTensor | Joined):
        return list(weight.pieces.values())
    return [weight.stored if isinstance(weight, Transposed) else weight]
