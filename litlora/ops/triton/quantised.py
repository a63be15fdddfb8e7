"""Kernels that read a packed weight: one dequantises it, and one multiplies a few tokens by it in registers."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from litlora.quant.format import QuantFormat, code_values, scale_levels

_ROWS, _WORDS = 16, 32
_WARPS = 4
_TILE = 16  # The tokens and the rows of a tensor core's product
_RANK_STEP = 32


@dataclass(frozen=True)
class _Format:
    """A `QuantFormat` as the constants that a kernel is compiled for."""

    inputs: int
    bits: int
    group: int
    run: int  # 0 unless the scales are nested
    table_size: int
    scale_type: tl.dtype
    scales: int  # From here on, the word at which each field starts. None for one that is absent
    zeros: int | None
    offset: int | None
    second_scales: int | None
    tag: int | None


def _kernel_arguments(
    packed: Tensor, quant: QuantFormat, tables: Tensor | None
) -> tuple[Tensor, int, Tensor | None, Tensor | None, _Format]:
    """The words, their rows' stride, and the `values`, `tables` and `FORMAT` of `_dequantise`."""
    if quant.nested and tables is None:
        tables = scale_levels(packed.device, quant.levels)
    values = None if quant.values == "integer" else code_values(quant.values, packed.device)
    sizes = quant.inputs, quant.bits, quant.group, quant.run, 0 if tables is None else tables.shape[-1]
    optional = map(quant.starts.get, ("zeros", "offset", "second_scales", "tag"))
    constants = _Format(*sizes, getattr(tl, quant.scales), quant.starts["scales"], *optional)
    return packed.view(torch.int32), packed.stride(0), values, tables, constants


@triton.jit
def _field(start: tl.tensor, offset: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return (start + offset).to(tl.pointer_type(DTYPE))


@triton.jit
def _load_words(start: tl.tensor, leading: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Those that begin with the inputs `leading`. Past a row's end its last is read again, so no load needs a mask."""
    return tl.load(start + tl.minimum(leading, FORMAT.inputs - 1) // (32 // FORMAT.bits))


@triton.jit
def _dequantise(
    words: tl.tensor,
    start: tl.tensor,  # Of each word's row
    leading: tl.tensor,  # Each word's first input
    place: tl.tensor,  # Of each code in its word, along an axis of its own
    values: tl.tensor,  # (codes,), or None for integers
    tables: tl.tensor,  # (modules, table_size), or None
    FORMAT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each weight's value and scale, in float32. What a word's codes share is loaded once for all of them."""
    LARGEST: tl.constexpr = (1 << FORMAT.bits) - 1
    shifted = words.to(tl.uint32) >> (place * FORMAT.bits).to(tl.uint32)
    own_input = tl.minimum(leading + place, FORMAT.inputs - 1)
    table, earlier = 0, 0
    if FORMAT.tag is not None:
        table = tl.load(_field(start, FORMAT.tag, tl.int16)).to(tl.int32) * FORMAT.table_size
        earlier = tl.load(_field(start, FORMAT.tag, tl.int16) + 1).to(tl.int32)
    if FORMAT.tag is not None and FORMAT.run == 0:
        group = tl.load(tables + table + own_input).to(tl.int32)
    elif FORMAT.group % (32 // FORMAT.bits) == 0:
        group = tl.minimum(leading, FORMAT.inputs - 1) // FORMAT.group
    else:
        group = own_input // FORMAT.group

    scale = tl.load(_field(start, FORMAT.scales, FORMAT.scale_type) + group)
    if FORMAT.run > 0:
        one_run: tl.constexpr = FORMAT.tag is None and FORMAT.run * FORMAT.group >= FORMAT.inputs
        run = 0 if one_run else (earlier + group) // FORMAT.run
        second = tl.load(_field(start, FORMAT.second_scales, tl.float32) + run)
        offset = tl.load(_field(start, FORMAT.offset, tl.float32))
        scale = tl.load(tables + table + scale.to(tl.int32)) * second + offset
    if FORMAT.zeros is None:
        # By the byte, which takes fewer instructions for each weight than an index of floats does.
        value = tl.load(_field(values.to(tl.pointer_type(tl.uint8)), (shifted << 2) & (LARGEST << 2), tl.float32))
    else:
        zero = tl.load(_field(start, FORMAT.zeros, tl.uint8) + group)
        value = ((shifted & LARGEST).to(tl.int32) - zero.to(tl.int32)).to(tl.float32)
    return value, scale.to(tl.float32)


@triton.jit
def dequantise_kernel(
    packed: tl.tensor, stride: tl.tensor, values: tl.tensor, tables: tl.tensor, FORMAT: tl.constexpr,
    out: tl.tensor, rows: tl.tensor, first: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, WORDS: tl.constexpr,
) -> None:  # fmt: skip
    """The axes are rows, words and the codes of a word."""
    PER_WORD: tl.constexpr = 32 // FORMAT.bits
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None, None]
    leading = (tl.program_id(1) * WORDS + tl.arange(0, WORDS)[None, :, None]) * PER_WORD
    place = tl.arange(0, PER_WORD)[None, None, :]
    start, column = packed + tl.minimum(row, rows - 1) * stride, leading + place
    words = _load_words(start, first + leading, FORMAT)
    value, scale = _dequantise(words, start, first + leading, place, values, tables, FORMAT)
    tl.store(out + row * width + column, (value * scale).to(out.dtype.element_ty), (row < rows) & (column < width))


def dequantise_into(packed: Tensor, quant: QuantFormat, tables: Tensor | None, first: int, out: Tensor) -> None:
    rows, width = out.shape
    dequantise_kernel[triton.cdiv(rows, _ROWS), triton.cdiv(width * quant.bits, 32 * _WORDS)](
        *_kernel_arguments(packed, quant, tables),
        *(out, rows, first, width, _ROWS, _WORDS),
        num_warps=4,
        enable_fp_fusion=False,  # A fused multiply-add would round a nested scale differently from bitsandbytes.
    )


# With a stride that is known to be aligned, a thread would load four words, and pass them on through shared memory.
@triton.jit(do_not_specialize=["stride", "tokens", "outputs", "rank"])
def product_kernel(
    packed: tl.tensor, stride: tl.tensor, values: tl.tensor, tables: tl.tensor, FORMAT: tl.constexpr,
    x: tl.tensor, xa: tl.tensor, b: tl.tensor, y: tl.tensor, tokens: tl.tensor, outputs: tl.tensor, rank: tl.tensor,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, WORDS: tl.constexpr, WARPS: tl.constexpr, RANK_STEP: tl.constexpr,
) -> None:  # fmt: skip
    """With TOKENS of 1 it multiplies and adds, and with more it uses tensor cores.

    A program takes a few full rows, so a layer of 4,096 rows fills a GPU without partial sums in memory or atomic adds.
    Its warps split the rows' length. Each thread reads one word of every row at a time, next to its neighbours' words,
    and dequantises all of that word's codes.

    The weights' axes are a word's codes, rows and words: Triton spreads the last axes over the threads.
    """
    PER_WORD: tl.constexpr = 32 // FORMAT.bits
    STEP: tl.constexpr = WORDS * PER_WORD
    SHARE: tl.constexpr = STEP // WARPS
    # Programs with the same rows are neighbours, so that they run together and find those in the cache.
    token_tile, row_tile = tl.program_id(0) % tl.cdiv(tokens, TOKENS), tl.program_id(0) // tl.cdiv(tokens, TOKENS)
    token, row = token_tile * TOKENS + tl.arange(0, TOKENS), row_tile * ROWS + tl.arange(0, ROWS)
    read_row = tl.minimum(row, outputs - 1).to(tl.int64)
    start = packed + read_row[None, :, None] * stride
    place, leading = tl.arange(0, PER_WORD)[:, None, None], tl.arange(0, WORDS)[None, None, :] * PER_WORD

    sums = tl.zeros((ROWS, WORDS) if TOKENS == 1 else (WARPS, ROWS, TOKENS), tl.float32)
    words = _load_words(start, leading, FORMAT)
    for first in range(0, FORMAT.inputs, STEP):
        prefetched = _load_words(start, first + STEP + leading, FORMAT)
        value, scale = _dequantise(words, start, first + leading, place, values, tables, FORMAT)
        if TOKENS == 1:
            column = first + leading + place
            own = tl.load(x + token_tile * FORMAT.inputs + column, column < FORMAT.inputs, 0.0).to(tl.float32)
            if scale.shape[0] == 1:  # A word's codes share it.
                sums += tl.sum(value * own, 0) * tl.sum(scale, 0)
            else:
                sums += tl.sum(value * scale * own, 0)
        else:
            column = first + tl.arange(0, WARPS)[:, None, None] * SHARE + tl.arange(0, SHARE)[None, :, None]
            inside = (token[None, None, :] < tokens) & (column < FORMAT.inputs)
            own = tl.load(x + token[None, None, :] * FORMAT.inputs + column, inside, 0.0)
            # Summing an axis of one makes Triton round the weights before it passes them through shared memory.
            weights = tl.sum((value * scale).to(own.dtype)[None], 0).to(own.dtype)
            sums = tl.dot(weights.permute(1, 2, 0).reshape(ROWS, WARPS, SHARE).permute(1, 0, 2), own, sums)
        words = prefetched
    result = tl.sum(sums, 1)[:, None] if TOKENS == 1 else tl.sum(sums, 0)

    if xa is not None:
        for first in range(0, rank, RANK_STEP):
            inner = first + tl.arange(0, RANK_STEP)
            b_tile = tl.load(b + read_row[:, None] * rank + inner[None, :], inner[None, :] < rank, 0.0)
            xa_tile = tl.load(
                xa + token[:, None] * rank + inner[None, :], (token[:, None] < tokens) & (inner[None, :] < rank), 0.0
            )
            if TOKENS == 1:
                result += tl.sum(b_tile.to(tl.float32) * xa_tile.to(tl.float32), 1)[:, None]
            else:
                result = tl.dot(b_tile, tl.trans(xa_tile), result)
    wanted = (token[None, :] < tokens) & (row[:, None] < outputs)
    tl.store(y + token[None, :] * outputs + row[:, None], result.to(y.dtype.element_ty), wanted)


def forward(
    x: Tensor,
    weight: Tensor,
    quant: QuantFormat,
    tables: Tensor | None,
    xa: Tensor | None,
    b: Tensor | None,
    tensor_cores: bool,
) -> Tensor:
    """As `quantised_matmul.forward`. Without `tensor_cores`, which take 16-bit tokens, each token is done by itself."""
    y = x.new_empty(len(x), len(weight))
    tokens, rows, words = (_TILE, _TILE, 16 * _WARPS) if tensor_cores else (1, 4, 32 * _WARPS)
    adapter = (None, None) if xa is None or b is None else (xa.contiguous(), b.contiguous())
    product_kernel[(triton.cdiv(len(x), tokens) * triton.cdiv(len(weight), rows),)](
        *_kernel_arguments(weight, quant, tables),
        *(x.contiguous(), *adapter, y, *y.shape, 0 if xa is None else xa.shape[1]),
        *(tokens, rows, words, _WARPS, _RANK_STEP),
        num_warps=_WARPS,
        num_stages=1,
        enable_fp_fusion=True,
    )
    return y
