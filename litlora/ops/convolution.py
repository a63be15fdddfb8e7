"""A causal depthwise convolution over the examples of a packed batch.

T tokens, S segments, C channels. A token's result reads the `reach` = (taps - 1) * dilation tokens before it.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from litlora.batch import Batch


def causal_convolution_reference(
    x: Tensor,  # (T, C)
    weight: Tensor,  # (C, taps). The last tap is the token's own
    batch: Batch,
    *,
    bias: Tensor | None = None,  # (C,)
    silu: bool = False,
    dilation: int = 1,
) -> Tensor:  # (T, C)
    """Torch's own convolution, over the whole example of each segment."""
    x, y = x if batch.key_index is None else x[batch.key_index.clamp(max=len(x) - 1)], []
    for (tokens, seen), first in zip(batch.segments, batch.key_bounds.tolist(), strict=False):
        example = F.pad(x[first : first + seen].T, ((weight.shape[1] - 1) * dilation, 0))
        y.append(F.conv1d(example, weight[:, None], dilation=dilation, groups=len(weight)).T[seen - tokens :])
    return _finish(torch.cat(y), bias, silu)


def causal_convolution(
    x: Tensor,
    weight: Tensor,
    batch: Batch,
    tails: Tensor | None = None,  # (S, reach, C), of a cache
    *,
    bias: Tensor | None = None,
    silu: bool = False,
    dilation: int = 1,
) -> Tensor:
    """A segment with a past continues its row of `tails`, and every segment leaves its last inputs there.

    Nothing is read on the host, so a CUDA graph can capture it.
    """
    reach = (weight.shape[1] - 1) * dilation
    sources = _around_starts(batch, reach).to(x.device)
    with torch.no_grad():
        starts = _rows_or_zeros(x, sources)
    if tails is not None:
        tails, tokens = tails[: len(sources)], batch.token_bounds.diff()[:, None]
        continues = batch.key_bounds.diff()[:, None] > tokens
        starts[:, :reach] = torch.where(continues[..., None], tails, 0)
        # A segment of fewer than `reach` tokens keeps some of its old tail.
        last = tokens + torch.arange(-reach, 0, device=x.device)
        old = starts.take_along_dim((last + reach).clamp(max=reach)[..., None], 1)
        tails.copy_(torch.where(last[..., None] < 0, old, x[batch.token_bounds[:-1, None] + last.clamp(min=0)]))
    return _finish(_Convolution.apply(x, weight, starts, sources, dilation), bias, silu)


def convolution_step(
    x: Tensor, weight: Tensor, tails: Tensor, *, bias: Tensor | None = None, silu: bool = False, dilation: int = 1
) -> Tensor:
    """Decoding: one token for each row of `tails`, which are updated in place."""
    inputs = torch.cat([tails, x[:, None]], 1)
    tails.copy_(inputs[:, 1:])
    return _finish((inputs[:, ::dilation] * weight.T.to(x.dtype)).sum(1), bias, silu)


def _finish(y: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    y = y if bias is None else y + bias.to(y.dtype)
    return F.silu(y) if silu else y


def _around_starts(batch: Batch, reach: int) -> Tensor:  # (S, 2 * reach)
    """The `reach` tokens before each segment in its example, then its own first ones. T where there is none."""
    first, tokens = batch.token_bounds[:-1, None], batch.token_bounds.diff()[:, None]
    offsets = torch.arange(-reach, reach, device=first.device)
    if batch.key_index is None:
        return torch.where((offsets >= 0) & (offsets < tokens), first + offsets, len(batch.tokens))
    keys = batch.key_bounds[1:, None] - tokens + offsets
    exists = (keys >= batch.key_bounds[:-1, None]) & (offsets < tokens)
    return torch.where(exists, batch.key_index[keys * exists], len(batch.tokens))


def _rows_or_zeros(x: Tensor, index: Tensor) -> Tensor:
    return torch.where(index[..., None] < len(x), x[index.clamp(max=len(x) - 1)], 0)


def _shifts(rows: int, taps: int, dilation: int) -> Iterator[tuple[int, slice, slice]]:
    """Each tap but the last, the rows that it reads, and the rows that it adds to."""
    for tap in range(taps - 1):
        shift = min(rows, (taps - 1 - tap) * dilation)
        yield tap, slice(0, rows - shift), slice(shift, rows)


def _filter(x: Tensor, taps: Tensor, dilation: int, out: Tensor | None = None, transposed: bool = False) -> Tensor:
    """The convolution of (..., rows, C) as one sequence, or its transpose."""
    y = torch.mul(x, taps[-1], out=out)
    for tap, earlier, later in _shifts(x.shape[-2], len(taps), dilation):
        source, target = (later, earlier) if transposed else (earlier, later)
        y[..., target, :].addcmul_(x[..., source, :], taps[tap])
    return y


def _taps_gradient(x: Tensor, d_y: Tensor, taps: int, dilation: int, dtype: torch.dtype) -> Tensor:  # (C, taps)
    pairs = [(earlier, later) for _, earlier, later in _shifts(x.shape[-2], taps, dilation)] + [(slice(None),) * 2]
    x = x.to(torch.promote_types(x.dtype, dtype))  # A product may overflow float16.
    return torch.stack([(x[..., a, :] * d_y[..., b, :]).flatten(0, -2).sum(0) for a, b in pairs], 1)


class _Convolution(torch.autograd.Function):
    """Convolves all tokens as one sequence, then replaces the first `reach` results of each segment.

    Row T of a result is a spare one, where the missing rows of `sources` go.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, starts: Tensor, sources: Tensor, dilation: int) -> Tensor:
        taps, reach = weight.T.to(x.dtype).contiguous(), sources.shape[1] // 2
        ctx.save_for_backward(taps, sources, *((x, starts) if weight.requires_grad else ()))
        ctx.dilation, ctx.weight_dtype = dilation, weight.dtype
        y = x.new_empty(len(x) + 1, x.shape[1])
        _filter(x, taps, dilation, out=y[:-1])
        y[sources[:, reach:]] = _filter(starts, taps, dilation)[:, reach:]
        return y[:-1]

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        taps, sources, *inputs = ctx.saved_tensors
        replaced = sources[:, sources.shape[1] // 2 :]
        d_starts = F.pad(_rows_or_zeros(d_y, replaced), (0, 0, replaced.shape[1], 0))
        d_y = torch.cat([d_y, d_y[:1]]).index_fill_(0, replaced.flatten(), 0)
        d_x = d_y.new_empty(d_y.shape)
        _filter(d_y[:-1], taps, ctx.dilation, out=d_x[:-1], transposed=True)
        d_x.index_add_(0, sources.flatten(), _filter(d_starts, taps, ctx.dilation, transposed=True).flatten(0, 1))
        d_weight = None
        if inputs:
            (x, starts), settings = inputs, (len(taps), ctx.dilation, ctx.weight_dtype)
            d_weight = _taps_gradient(x, d_y[:-1], *settings) + _taps_gradient(starts, d_starts, *settings)
        return d_x[:-1], d_weight, None, None, None
