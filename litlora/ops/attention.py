"""Causal attention inside the segments of a packed batch, and over a KV cache.

T tokens, B sequences, H query heads, G key-value heads, E head size.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from litlora.batch import Batch
from litlora.ops.activation import soft_cap, soft_cap_
from litlora.ops.kernels import uses

_TILE = 128  # Queries in a tile of `tiled_attention`. Smaller ones skip more masked scores, but make more calls.
_CAUSAL_FROM_THE_END = 2  # The memory-efficient kernel's mask type


def attention(
    q: Tensor,  # (T, H, E)
    k: Tensor,  # (T, G, E), or from a KV cache (K, G, E) or (T, G, keys, E)
    v: Tensor,  # as k
    batch: Batch,
    window: int | None,  # A query sees this many keys, its own included
    scale: float,  # Of the scores
    cap: float | None = None,  # Their soft cap
    sinks: Tensor | None = None,  # (H,), a logit that joins each softmax and has no value
) -> Tensor:  # (T, H, E)
    """Runs the fastest version that suits the device, dtype and batch."""
    if k.dim() == 4:
        return decode_attention(q, k, v, batch, window, scale, cap, sinks)
    if batch.key_index is not None:
        k, v = gather_rows(k, batch.key_index), gather_rows(v, batch.key_index)
    kind = q.device, q.dtype, q.shape[-1]
    if cap is not None and sinks is None and uses("capped_attention", *kind):
        from litlora.ops.triton.attention import capped_attention

        return capped_attention(q, k, v, batch, window, scale, cap)
    if cap is None and uses("flash_attention", *kind):
        return flash_attention(q, k, v, batch, window, scale, sinks)
    sliding = window is not None and window < batch.longest
    # Torch 2.11's memory-efficient backward kernel misplaces the window where a segment has more keys than queries.
    window_is_safe = not sliding or batch.key_index is None
    if cap is None and batch.fixed_shape and window_is_safe and uses("efficient_attention", *kind):
        return efficient_attention(q, k, v, batch, window, scale, sinks)
    if q.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("This attention reads the segments on the host, so a CUDA graph can't capture it")
    # On a CPU, torch's kernel is slow in bfloat16 and computes the scores outside a window too.
    slow = q.is_cpu and len(q) > 1 and (q.dtype == torch.bfloat16 or sliding)
    holds_all_scores = q.is_mps and q.shape[-1] > 256
    if cap is not None or sinks is not None or slow or holds_all_scores:
        return tiled_attention(q, k, v, batch, window, scale, cap, sinks)
    return attention_reference(q, k, v, batch, window, scale)


def attention_reference(q: Tensor, k: Tensor, v: Tensor, batch: Batch, window: int | None, scale: float) -> Tensor:
    """Torch's own attention, a segment at a time. It runs on every device and in every dtype."""
    if q.is_cuda:  # Without flash attention, grouped heads would fall to the kernel that stores every score.
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    token_counts, key_counts = map(list, zip(*batch.segments, strict=True))
    queries = q[None].split(token_counts, 1)
    keys, values = (t[None, : sum(key_counts)].split(key_counts, 1) for t in (k, v))
    outputs = []
    for (tokens, seen), *segment in zip(batch.segments, queries, keys, values, strict=True):
        sliding = window is not None and window < seen
        masked = sliding or 1 < tokens < seen  # `is_causal` aligns at the start, so it suits only equal lengths.
        shape = (tokens, seen, window if sliding else None)
        if masked and shape not in batch.masks:
            batch.masks[shape] = _causal_mask(*shape, like=q)
        q, k, v = (t.transpose(1, 2) for t in segment)
        with _without_cudnn(q):
            y = F.scaled_dot_product_attention(
                q, k, v, batch.masks.get(shape), is_causal=not masked and tokens > 1, scale=scale, enable_gqa=True
            )
        outputs.append(y[0].transpose(0, 1))
    return torch.cat(outputs)


def _causal_mask(tokens: int, keys: int, window: int | None, like: Tensor) -> Tensor:
    masked_out = like.new_full((tokens, keys), -torch.inf)
    future = masked_out.triu(keys - tokens + 1)
    return future if window is None else future + masked_out.tril(keys - tokens - window)


def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, batch: Batch, window: int | None, scale: float, sinks: Tensor | None = None
) -> Tensor:
    """All segments in one kernel. This is the op under `varlen_attn`, which lacks grouped heads on torch 2.11."""
    sliding = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    return _FlashAttention.apply(q, k, v, sinks, batch, {"scale": scale, **sliding})


def _bounds(batch: Batch) -> tuple[Tensor, Tensor, int, int]:
    return batch.token_bounds, batch.key_bounds, batch.longest, batch.longest


def _add_sinks_(y: Tensor, logsumexp: Tensor, sinks: Tensor) -> Tensor:  # (T, H, E), (T, H), (H,)
    """Corrects a kernel's output in place, and returns the sinks' weights (T, H).

    A kernel's log-sum-exp has no gradient, so autograd would get this wrong. The backward kernel is exact if it is
    given the corrected output, and a log-sum-exp that includes the sinks.
    """
    y.mul_((logsumexp - sinks).sigmoid()[..., None])
    return (sinks - logsumexp).sigmoid()


def _sinks_gradient(y: Tensor, d_y: Tensor, sink_weights: Tensor) -> Tensor:
    return -(torch.linalg.vecdot(y.float(), d_y.float()) * sink_weights).sum(0)


class _FlashAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, batch: Batch, settings: dict[str, Any]
    ) -> Tensor:
        ctx.bounds, ctx.settings, sink_weights = _bounds(batch), settings, None
        y, logsumexp, seed, offset, _ = torch.ops.aten._flash_attention_forward(
            q, k, v, *ctx.bounds, dropout_p=0.0, is_causal=True, return_debug_mask=False, **settings
        )
        if sinks is not None:  # `logsumexp` is (H, T).
            sink_weights = _add_sinks_(y, logsumexp.T, sinks)
            logsumexp = torch.logaddexp(logsumexp, sinks.float()[:, None])
        ctx.save_for_backward(q, k, v, y, logsumexp, seed, offset, sink_weights)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, y, logsumexp, seed, offset, sink_weights = ctx.saved_tensors
        gradients = torch.ops.aten._flash_attention_backward(
            d_y.contiguous(), q, k, v, y, logsumexp, *ctx.bounds, 0.0, True, seed, offset, **ctx.settings
        )
        return *gradients, _sinks_gradient(y, d_y, sink_weights) if ctx.needs_input_grad[3] else None, None, None


def efficient_attention(
    q: Tensor, k: Tensor, v: Tensor, batch: Batch, window: int | None, scale: float, sinks: Tensor | None = None
) -> Tensor:
    """All segments in torch's memory-efficient kernel, for the cards, dtypes and head sizes that lack flash attention.

    Its backward pass allocates float32 memory for `longest` queries in every segment, so only CUDA graphs use it.
    """
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    window = window if window is not None and window < batch.longest else None
    return _EfficientAttention.apply(q[None], k[None], v[None], sinks, batch, {"scale": scale, "window_size": window})[
        0
    ]


class _EfficientAttention(torch.autograd.Function):
    """Torch's own derivative of the op drops the window."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, batch: Batch, settings: dict[str, Any]
    ) -> Tensor:
        ctx.bounds, ctx.settings, sink_weights = _bounds(batch), settings, None
        y, logsumexp, seed, offset, *_ = torch.ops.aten._efficient_attention_forward(
            q, k, v, None, *ctx.bounds, 0.0, _CAUSAL_FROM_THE_END, True, **settings
        )
        if sinks is not None:  # `logsumexp` is (S, H, `longest` rounded up).
            segments, offsets = segment_of_each_token(batch)
            sink_weights = _add_sinks_(y[0], logsumexp[segments, :, offsets], sinks)
            logsumexp = torch.logaddexp(logsumexp, sinks.float()[:, None])
        ctx.save_for_backward(q, k, v, y, logsumexp, seed, offset, sink_weights)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, y, logsumexp, seed, offset, sink_weights = ctx.saved_tensors
        others = (*ctx.bounds, logsumexp, 0.0, seed, offset, _CAUSAL_FROM_THE_END, False)
        gradients = torch.ops.aten._efficient_attention_backward(
            d_y.contiguous(), q, k, v, None, y, *others, **ctx.settings
        )
        d_sinks = _sinks_gradient(y[0], d_y[0], sink_weights) if ctx.needs_input_grad[3] else None
        return *gradients[:3], d_sinks, None, None


def segment_of_each_token(batch: Batch) -> tuple[Tensor, Tensor]:
    """And the token's place in it, both (T,). They come from the bounds, so a CUDA graph keeps them right."""
    tokens = torch.arange(len(batch.tokens), dtype=torch.int32, device=batch.token_bounds.device)
    segments = torch.searchsorted(batch.token_bounds[1:], tokens, right=True)
    return segments, tokens - batch.token_bounds[segments]


def tiled_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: Batch,
    window: int | None,
    scale: float,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attention from batched matmuls, for where torch's own kernel is slow or lacks a soft cap or sinks.

    Scores and their softmax are float32, as in a flash kernel, and exist for one tile of queries at a time.
    """
    return _TiledAttention.apply(q, k, v, sinks, batch.segments, window, scale, cap)


def _by_group(x: Tensor, groups: int) -> Tensor:
    """(T, H, E) -> (G, T, H / G, E): the heads that read the same keys become rows of one matmul."""
    return x.unflatten(1, (groups, -1)).transpose(0, 1).contiguous()


def _by_token(x: Tensor) -> Tensor:
    return x.transpose(0, 1).flatten(1, 2)


@functools.cache
def _future(tokens: int, device: torch.device) -> Tensor:
    return torch.full((tokens, tokens), -torch.inf, device=device).triu(1)[:, None]


def _tiles(
    q: Tensor,
    k: Tensor,
    sinks: Tensor | None,
    segments: tuple[tuple[int, int], ...],
    window: int | None,
    scale: float,
    cap: float | None,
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
            yield queries, keys, _softmax(by_query, sinks).flatten(1, 2), slopes
        token_start, key_start = token_start + tokens, key_start + seen


def _softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Of (G, queries, H / G, keys). With sinks, a row's weights add up to less than 1."""
    weights = scores.softmax(-1)
    if sinks is None:
        return weights
    logsumexp = scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log()
    return weights.mul_((logsumexp - sinks.view(len(scores), 1, -1, 1)).sigmoid())


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *settings: Any) -> Tensor:
        q, k, v = _by_group(q, k.shape[1]), k.transpose(0, 1).contiguous(), v.transpose(0, 1).contiguous()
        ctx.save_for_backward(q, k, v, sinks)
        ctx.settings = settings
        outputs = [weights.to(v.dtype) @ v[:, keys] for _, keys, weights, _ in _tiles(q, k, sinks, *settings)]
        return _by_token(torch.cat(outputs, 1).view_as(q))

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks = ctx.saved_tensors
        d_y, d_q, scale = _by_group(d_y, len(k)), [], ctx.settings[2]
        d_k, d_v = (torch.zeros_like(t, dtype=torch.float32) for t in (k, v))
        d_sinks = torch.zeros_like(sinks, dtype=torch.float32) if ctx.needs_input_grad[3] else None
        for queries, keys, weights, slopes in _tiles(q, k, sinks, *ctx.settings):
            d_output = d_y[:, queries].flatten(1, 2)
            d_v[:, keys] += weights.to(v.dtype).mT @ d_output
            d_weights = (d_output @ v[:, keys].mT).float()
            d_scores = torch._softmax_backward_data(d_weights, weights, -1, torch.float32)
            if d_sinks is not None:  # The gradients of a softmax's logits add up to 0.
                d_sinks -= d_scores.unflatten(1, (-1, q.shape[2])).sum((1, 3)).flatten()
            d_scores = (d_scores if slopes is None else d_scores.mul_(slopes)).to(q.dtype)
            d_q.append(d_scores @ k[:, keys])
            d_k[:, keys] += d_scores.mT @ q[:, queries].flatten(1, 2)
        d_k, d_v = (t.transpose(0, 1).to(k.dtype) for t in (d_k * scale, d_v))
        return _by_token(torch.cat(d_q, 1).view_as(q)) * scale, d_k, d_v, d_sinks, None, None, None, None


def decode_attention(
    q: Tensor,  # (B, H, E)
    k: Tensor,  # (B, G, keys, E), of which a row's token sees those up to its own position
    v: Tensor,  # as k
    batch: Batch,
    window: int | None,
    scale: float,
    cap: float | None,
    sinks: Tensor | None = None,
) -> Tensor:  # (B, H, E)
    """Decoding: one new token for each row of a KV cache. No shape depends on the lengths, as CUDA graphs require."""
    if not uses("decode_attention", q.device, q.dtype, q.shape[-1]):
        return decode_attention_reference(q, k, v, batch, window, scale, cap, sinks)
    from litlora.ops.triton import decode

    return decode.decode_attention(q, k, v, batch, window, scale, cap, sinks)


def decode_attention_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: Batch,
    window: int | None,
    scale: float,
    cap: float | None,
    sinks: Tensor | None = None,
) -> Tensor:
    shape = (len(q), k.shape[2], window)
    if shape not in batch.masks:
        distance = batch.positions[:, None] - torch.arange(k.shape[2], device=q.device)
        masked_out = distance < 0 if window is None else (distance < 0) | (distance >= window)
        batch.masks[shape] = q.new_zeros(masked_out.shape).masked_fill_(masked_out, -torch.inf)[:, None, None]
    # The heads that read the same keys act as several queries of one head, so the KV cache is read once.
    grouped, mask = q.unflatten(1, (k.shape[1], -1)), batch.masks[shape]
    if cap is None and sinks is None:
        with _without_cudnn(q):
            return F.scaled_dot_product_attention(grouped, k, v, mask, scale=scale).flatten(1, 2)
    scores = soft_cap((grouped * scale @ k.mT).float(), cap) + mask
    return (_softmax(scores.transpose(0, 1), sinks).transpose(0, 1).to(v.dtype) @ v).flatten(1, 2)


def gather_rows(x: Tensor, index: Tensor) -> Tensor:
    """`x[index]`, with its gradient summed in float32, since a token of a shared prefix is picked many times.

    The index `len(x)` marks an unused row, whose gradient is dropped: flash attention leaves it unwritten.
    """
    return _GatherRows.apply(x, index)


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.tokens = len(x)
        return x.index_select(0, index.clamp(max=len(x) - 1))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        summed = gradient.new_zeros((ctx.tokens + 1, *gradient.shape[1:]), dtype=torch.float32)
        return summed.index_add_(0, ctx.saved_tensors[0], gradient.float())[:-1].to(gradient.dtype), None


def _without_cudnn(q: Tensor) -> contextlib.AbstractContextManager:
    """Left to itself, torch picks cuDNN on Hopper and later cards, which builds a plan for each new shape."""
    return sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]) if q.is_cuda else contextlib.nullcontext()
