"""Dequantising the rows of a packed weight. Values are computed in float32 and rounded once."""

from typing import Any

import torch
from torch import Tensor

from litlora.ops.kernels import uses
from litlora.quant.format import QuantFormat, byte_values, named_format, scale_levels

# Weights that the reference works on at once. On a CPU they stay in cache, and elsewhere they amortise the launches.
_CPU_PIECE, _GPU_PIECE = 2**18, 2**22
_LOOKUP_DTYPES = {2: torch.complex128, 4: torch.int64, 8: torch.float32}  # As wide as the float32 values of one byte


def dequantise_reference(
    packed: Tensor,  # (n, words)
    quant: QuantFormat,
    tables: Tensor | None,
    first: int,  # The first input that is wanted, a multiple of 16
    out: Tensor,  # (n, inputs that are wanted), contiguous
) -> None:
    rows = max(1, (_CPU_PIECE if packed.is_cpu else _GPU_PIECE) // out.shape[1])
    for piece, dense in zip(packed.split(rows), out.split(rows), strict=True):
        _dequantise_piece(piece, quant, tables, first, dense)


def dequantise_into(packed: Tensor, quant: QuantFormat, tables: Tensor | None, first: int, out: Tensor) -> None:
    if not uses("dequantise", packed.device):
        return dequantise_reference(packed, quant, tables, first, out)
    from litlora.ops.triton import quantised

    return quantised.dequantise_into(packed, quant, tables, first, out)


@torch.library.custom_op("litlora::dequantise", mutates_args=())
def dequantise(packed: Tensor, format_name: str, tables: Tensor | None, dtype: torch.dtype) -> Tensor:  # -> (n, in)
    out = _dense_shape(packed, format_name, tables, dtype)
    dequantise_into(packed, named_format(format_name), tables, 0, out)
    return out


@dequantise.register_fake
def _dense_shape(packed: Tensor, format_name: str, tables: Any, dtype: torch.dtype) -> Tensor:
    return packed.new_empty((packed.shape[0], named_format(format_name).inputs), dtype=dtype)


def reference_bytes(quant: QuantFormat, weights: int, device_type: str) -> int:
    """What the reference holds beside its result: indices and values, and under act-order each weight's group."""
    return min(weights, _CPU_PIECE if device_type == "cpu" else _GPU_PIECE) * (20 if quant.shuffled else 8)


def _dequantise_piece(packed: Tensor, quant: QuantFormat, tables: Tensor | None, first: int, out: Tensor) -> None:
    width, group = out.shape[1], quant.group
    values = _code_values(packed, quant, first, width)
    factors = [_scales(packed, quant, tables)]
    if quant.values == "integer":
        factors.append(quant.field(packed, "zeros").float())
    if tables is not None and quant.shuffled:
        groups = tables[:, first : first + width].index_select(0, quant.field(packed, "tag")[:, 0].int()).long()
        factors = [factor.gather(1, groups) for factor in factors]
    elif first % group == width % group == 0:
        values, out = values.unflatten(1, (-1, group)), out.unflatten(1, (-1, group))
        factors = [factor[:, first // group : (first + width) // group, None] for factor in factors]
    elif quant.groups > 1:
        factors = [factor[:, torch.arange(first, first + width, device=out.device) // group] for factor in factors]
    if quant.values == "integer":
        values -= factors[1]
    torch.mul(values, factors[0], out=out)


def _code_values(packed: Tensor, quant: QuantFormat, first: int, width: int) -> Tensor:  # -> (n, width), float32
    codes = quant.field(packed, "codes")[:, first * quant.bits // 8 : -(-(first + width) * quant.bits // 8)]
    if quant.values == "integer" and quant.bits == 8:
        return codes.float()
    table = byte_values(quant.values, quant.bits, packed.device)
    if packed.is_cpu:  # Looking up single elements is several times faster than looking up short rows.
        table = table.view(_LOOKUP_DTYPES[quant.bits])[:, 0]
    return table.index_select(0, codes.int().flatten()).view(torch.float32).view(len(packed), -1)[:, :width]


def _scales(packed: Tensor, quant: QuantFormat, tables: Tensor | None) -> Tensor:  # -> (n, groups), float32
    scales = quant.field(packed, "scales")
    if not quant.nested:
        return scales.float()
    second = quant.field(packed, "second_scales")
    if tables is None:
        levels = scale_levels(packed.device, quant.levels)[scales.int()]
    else:
        table, earlier = quant.field(packed, "tag").long().split(1, 1)
        levels = tables[table, scales.long()]
        second = second.gather(1, (earlier + torch.arange(quant.groups, device=packed.device)) // quant.run)
    return levels * second + quant.field(packed, "offset")
