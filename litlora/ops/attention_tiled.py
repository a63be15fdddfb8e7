"""Attention from batched matmuls, where torch's own kernel is slow or lacks a soft cap.

On a CPU that kernel leaves the bfloat16 instructions idle, and skips nothing outside a window.
Scores and their softmax are float32, as in a flash kernel. They exist for one tile of queries at a time.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from litlora.batch import Batch
from litlora.ops.soft_cap import soft_cap_

_TILE = 128  # Queries. Smaller tiles skip more of the masked half, and larger ones make fewer calls.


def tiled_attention(
    q: Tensor, k: Tensor, v: Tensor, batch: Batch, window: int | None, scale: float, cap: float | None
) -> Tensor:
    return _TiledAttention.apply(q, k, v, batch.segments, window, scale, cap)


def _by_group(x: Tensor, groups: int) -> Tensor:
    """(T, H, E) -> (G, T, H / G, E): the heads that read the same keys become rows of one matmul."""
    return x.unflatten(1, (groups, -1)).transpose(0, 1).contiguous()


def _by_token(x: Tensor) -> Tensor:
    return x.transpose(0, 1).flatten(1, 2)


@functools.cache
def _future(tokens: int, device: torch.device) -> Tensor:
    return torch.full((tokens, tokens), -torch.inf, device=device).triu(1)[:, None]


def _tiles(
    q: Tensor, k: Tensor, segments: tuple[tuple[int, int], ...], window: int | None, scale: float, cap: float | None
) -> Iterator[tuple[slice, slice, Tensor, Tensor | None]]:
    """Each tile's queries, the keys that they see, their weights (G, queries * H / G, keys) and the cap's slopes."""
    q, k = q.float() * scale, k.float().mT
    token_start = key_start = 0
    for tokens, seen in segments:
        for first in range(0, tokens, _TILE):
            count = min(_TILE, tokens - first)
            past = seen - tokens + first
            skipped = 0 if window is None else max(0, past + 1 - window)
            queries = slice(token_start + first, token_start + first + count)
            keys = slice(key_start + skipped, key_start + past + count)
            scores = q[:, queries].flatten(1, 2) @ k[:, :, keys]
            slopes = None if cap is None else soft_cap_(scores, cap)
            by_query = scores.unflatten(1, (count, -1))
            by_query[..., -count:] += _future(count, q.device)
            if window is not None and past + count > window:
                by_query += torch.full_like(by_query[0, :, 0], -torch.inf).tril(past - skipped - window)[:, None]
            yield queries, keys, scores.softmax(-1), slopes
        token_start, key_start = token_start + tokens, key_start + seen


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, *layout: Any) -> Tensor:
        q, k, v = _by_group(q, k.shape[1]), k.transpose(0, 1).contiguous(), v.transpose(0, 1).contiguous()
        ctx.save_for_backward(q, k, v)
        ctx.layout = layout
        mixed = [weights.to(v.dtype) @ v[:, keys] for _, keys, weights, _ in _tiles(q, k, *layout)]
        return _by_token(torch.cat(mixed, 1).view_as(q))

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        d_y, d_q, scale = _by_group(d_y, len(k)), [], ctx.layout[2]
        d_k, d_v = (torch.zeros_like(t, dtype=torch.float32) for t in (k, v))
        for queries, keys, weights, slopes in _tiles(q, k, *ctx.layout):
            d_mixed = d_y[:, queries].flatten(1, 2)
            d_v[:, keys] += weights.to(v.dtype).mT @ d_mixed
            d_weights = (d_mixed @ v[:, keys].mT).float()
            d_scores = torch._softmax_backward_data(d_weights, weights, -1, torch.float32)
            d_scores = (d_scores if slopes is None else d_scores.mul_(slopes)).to(q.dtype)
            d_q.append(d_scores @ k[:, keys])
            d_k[:, keys] += d_scores.mT @ q[:, queries].flatten(1, 2)
        d_k, d_v = (t.transpose(0, 1).to(k.dtype) for t in (d_k * scale, d_v))
        return _by_token(torch.cat(d_q, 1).view_as(q)) * scale, d_k, d_v, None, None, None, None
