"""`unpack_reference` in one kernel, which reads each packed word once and writes each weight once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from litlora.quant.codebooks import code_values, scale_levels
from litlora.quant.layout import Layout

_ROWS, _COLUMNS = 16, 256
_SCALE_TYPES = {"float32": tl.float32, "float16": tl.float16, "bfloat16": tl.bfloat16, "uint8": tl.uint8}


@triton.jit
def _field(row_start, START: tl.constexpr, DTYPE: tl.constexpr):  # type: ignore[no-untyped-def]
    return (row_start + START).to(tl.pointer_type(DTYPE))


@triton.jit
def unpack_kernel(  # type: ignore[no-untyped-def]
    packed,  # (n, words), int32
    values,  # (codes,), or None for integers
    tables,  # (modules, TABLE_SIZE), or None
    out,  # (n, width)
    rows,
    first,
    width,
    stride,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,  # 0 unless the scales are nested
    TABLE_SIZE: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    SCALES: tl.constexpr,  # From here on, where the fields start. None for one that is absent
    ZEROS: tl.constexpr,
    OFFSET: tl.constexpr,
    SECOND_SCALES: tl.constexpr,
    TAG: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    # The axes are rows, words and the codes of a word. What a word's codes share is loaded once for all of them.
    PER_WORD: tl.constexpr = 32 // BITS
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None, None]
    leading = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS // PER_WORD)[None, :, None] * PER_WORD
    place = tl.arange(0, PER_WORD)[None, None, :]
    column = leading + place
    # Beyond the edges, the last row and column are read again, so that no load needs a mask.
    start = packed + tl.minimum(row, rows - 1) * stride
    word_input, own_input = first + tl.minimum(leading, width - 1), first + tl.minimum(column, width - 1)
    codes = (tl.load(start + word_input // PER_WORD) >> (place * BITS)) & ((1 << BITS) - 1)

    table, earlier = 0, 0
    if TAG is not None:
        table = tl.load(_field(start, TAG, tl.int16)).to(tl.int32) * TABLE_SIZE
        earlier = tl.load(_field(start, TAG, tl.int16) + 1).to(tl.int32)
    if TAG is not None and RUN == 0:
        group = tl.load(tables + table + own_input).to(tl.int32)
    elif GROUP % PER_WORD == 0:
        group = word_input // GROUP
    else:
        group = own_input // GROUP

    scale = tl.load(_field(start, SCALES, SCALE_TYPE) + group)
    if RUN > 0:
        second = tl.load(_field(start, SECOND_SCALES, tl.float32) + (earlier + group) // RUN)
        scale = tl.load(tables + table + scale.to(tl.int32)) * second + tl.load(_field(start, OFFSET, tl.float32))
    if ZEROS is None:
        value = tl.load(values + codes)
    else:
        value = (codes - tl.load(_field(start, ZEROS, tl.uint8) + group).to(tl.int32)).to(tl.float32)
    dense = (value * scale.to(tl.float32)).to(out.dtype.element_ty)
    tl.store(out + row * width + column, dense, mask=(row < rows) & (column < width))


def unpack_into(packed: Tensor, layout: Layout, tables: Tensor | None, first: int, out: Tensor) -> None:
    if layout.nested and tables is None:
        tables = scale_levels(packed.device)
    rows, width = out.shape
    unpack_kernel[triton.cdiv(rows, _ROWS), triton.cdiv(width, _COLUMNS)](
        packed.view(torch.int32),
        None if layout.values == "integer" else code_values(layout.values, packed.device),
        tables,
        out,
        rows,
        first,
        width,
        packed.stride(0),
        layout.bits,
        layout.group,
        layout.run,
        0 if tables is None else tables.shape[-1],
        _SCALE_TYPES[layout.scales],
        *map(layout.starts.get, ("scales", "zeros", "offset", "second_scales", "tag")),
        _ROWS,
        _COLUMNS,
        num_warps=4,
        enable_fp_fusion=False,  # A fused multiply-add would round a nested scale differently from bitsandbytes.
    )
