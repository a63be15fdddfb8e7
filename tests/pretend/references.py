"""Ops that a CPU lacks, or for which it returns other things than CUDA. They get float32 for 16-bit tensors."""

import itertools

import torch
import torch.nn.functional as F
from torch._C import DispatchKey

aten = torch.ops.aten


def _for_each_head(x, q):
    return x.repeat_interleave(q.shape[-3] // x.shape[-3], -3)


def _scores(q, k, scale, causal=False, left=None, bias=None, at_end=True):  # (..., H, T, E)
    scores = q @ _for_each_head(k, q).mT * (scale or q.shape[-1] ** -0.5) + (0 if bias is None else bias)
    distance = torch.arange(q.shape[-2])[:, None] + at_end * (k.shape[-2] - q.shape[-2]) - torch.arange(k.shape[-2])
    hidden = (distance < 0) & causal | (distance > left if left is not None and left >= 0 else False)
    return scores.masked_fill(hidden, -torch.inf)


def _attend(q, k, v, *settings, **options):
    return _scores(q, k, *settings, **options).softmax(-1) @ _for_each_head(v, q)


def _segments(query_bounds, key_bounds, most_queries, most_keys):
    for queries, keys in zip(*(itertools.pairwise(b.tolist()) for b in (query_bounds, key_bounds)), strict=True):
        assert queries[1] - queries[0] <= most_queries and keys[1] - keys[0] <= most_keys, "flash would skip rows"
        if queries[0] < queries[1]:
            yield slice(*queries), slice(*keys)


def _gradients(function, inputs, gradient):
    """Autograd is switched off below a dispatch mode."""
    keys = torch._C._dispatch_tls_local_include_set(), torch._C.DispatchKeySet(DispatchKey.AutocastCPU)
    with torch._C._ForceDispatchKeyGuard(*keys), torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        inputs = [t.detach().requires_grad_() for t in inputs]
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
            return torch.autograd.grad(function(*inputs), inputs, gradient)


def _flash(q, k, v, query_bounds, key_bounds, most_queries, most_keys, dropout, causal, debug, **options):
    q, k, v = (t.transpose(0, 1) for t in (q, k, v))
    y, logsumexp = torch.full_like(q, torch.nan), q.new_full(q.shape[:2], torch.nan)  # What the kernel leaves unwritten
    for queries, keys in _segments(query_bounds, key_bounds, most_queries, most_keys):
        scores = _scores(q[:, queries], k[:, keys], options.get("scale"), causal, options.get("window_size_left"))
        y[:, queries], logsumexp[:, queries] = scores.softmax(-1) @ _for_each_head(v[:, keys], q), scores.logsumexp(-1)
    return y.transpose(0, 1), logsumexp


def _flash_backward(d_y, q, k, v, y, logsumexp, *others, scale=None, window_size_left=None, **_):
    """Like the kernel, it trusts the output and the log-sum-exp that it is given."""
    d_y, q, k, v, y = (t.transpose(0, 1) for t in (d_y, q, k, v, y))
    d_q, d_k, d_v = (torch.full_like(t, torch.nan) for t in (q, k, v))
    for queries, keys in _segments(*others[:4]):
        scores = _scores(q[:, queries], k[:, keys], scale, others[5], window_size_left)
        weights, d_output = (scores - logsumexp[:, queries, None]).exp(), d_y[:, queries]
        d_weights = d_output @ _for_each_head(v[:, keys], q).mT - (d_output * y[:, queries]).sum(-1, keepdim=True)
        d_scores = weights * d_weights * (scale or q.shape[-1] ** -0.5)
        d_q[:, queries] = d_scores @ _for_each_head(k[:, keys], q)
        for gradient, by_head in ((d_k, d_scores.mT @ q[:, queries]), (d_v, weights.mT @ d_output)):
            gradient[:, keys] = by_head.unflatten(0, (len(k), -1)).sum(1)
    return tuple(t.transpose(0, 1) for t in (d_q, d_k, d_v))


def _as_flash(custom_mask_type, scale=None, window_size=None, **_):
    assert custom_mask_type in (0, 2), "only no mask, or a causal one from the bottom right, has a reference"
    return bool(custom_mask_type), {"scale": scale, "window_size_left": window_size - 1 if window_size else None}


def _efficient(q, k, v, bias, query_bounds, key_bounds, most_queries, most_keys, dropout, mask, *_, **options):
    causal, options = _as_flash(mask, **options)  # With bounds, the batch has one row.
    y, totals = _flash(q[0], k[0], v[0], query_bounds, key_bounds, most_queries, most_keys, 0, causal, False, **options)
    width = -(-most_queries // 32) * 32  # The log-sum-exp is (segments, H, width).
    pieces = totals.split(query_bounds.diff().tolist(), 1)
    return y, torch.stack([F.pad(piece, (0, width - piece.shape[1]), value=torch.inf) for piece in pieces])


def _efficient_backward(d_y, q, k, v, bias, y, *others, **options):
    causal, options = _as_flash(others[8], **options)
    totals = torch.cat([own[:, :count] for own, count in zip(others[4], others[0].diff().tolist(), strict=True)], 1)
    return _flash_backward(d_y[0], q[0], k[0], v[0], y[0], totals, *others[:4], 0, causal, **options)


def _into_out(function, tensors):
    def reference(*arguments, out=None, **options):  # Past the tensors there may be an `out_dtype`.
        values = function(*arguments[:tensors], **options)
        return values if out is None else out.copy_(values)

    return reference


def softmax_gradient_kernel(logits, targets, results, bias, V, STRIDE, CAP, BLOCK):
    z = logits.float() + (0 if bias is None else bias)
    z = z if CAP is None else CAP * (z / CAP).tanh()
    log_probs, wanted = z.log_softmax(1), targets.clamp(min=0).long()[:, None]
    results.copy_(log_probs.gather(1, wanted)[:, 0])
    gradient = (torch.arange(V) == wanted).float() - log_probs.exp()
    logits.copy_(gradient if CAP is None else gradient * (1 - (z / CAP).square()))


def _rms_norm(x, shape, weight, eps):
    factor = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    return x * factor * (1 if weight is None else weight), factor


def _rms_norm_backward(d_y, x, shape, factor, weight, wanted):
    unit, scaled = x * factor, d_y * (1 if weight is None else weight)
    return factor * (scaled - unit * (scaled * unit).mean(-1, keepdim=True)), (d_y * unit).flatten(0, -2).sum(0)


REFERENCES = {
    aten._flash_attention_forward.default: _flash,
    aten._flash_attention_backward.default: _flash_backward,
    aten._scaled_dot_product_flash_attention.default: lambda q, k, v, p=0, causal=False, debug=False, scale=None: (
        _attend(q, k, v, scale, causal)
    ),
    aten._scaled_dot_product_flash_attention_backward.default: lambda d_y, q, k, v, *a, scale=None: _gradients(
        lambda *qkv: _attend(*qkv, scale, a[7]), (q, k, v), d_y
    ),
    aten._scaled_dot_product_efficient_attention.default: lambda q, k, v, bias, _, p=0, causal=False, scale=None: (
        _attend(q, k, v, scale, causal, bias=bias, at_end=False)
    ),
    aten._scaled_dot_product_efficient_attention_backward.default: lambda d_y, q, k, v, bias, *a, scale=None: (
        _gradients(lambda *qkv: _attend(*qkv, scale, len(a) > 6 and a[6], bias=bias, at_end=False), (q, k, v), d_y)
    ),
    aten._fused_rms_norm.default: _rms_norm,
    aten._fused_rms_norm_backward.default: _rms_norm_backward,
    aten._efficient_attention_forward.default: _efficient,
    aten._efficient_attention_backward.default: _efficient_backward,
    **{
        getattr(op, overload): _into_out(op.default, tensors)
        for op, tensors in ((aten.mm, 2), (aten.bmm, 2), (aten.addmm, 3), (aten.baddbmm, 3))
        for overload in ("default", "out", "dtype", "dtype_out")
    },
    # A GPU's has no buffer.
    aten.log_sigmoid_forward.default: lambda x: (torch.nn.functional.logsigmoid(x), None),
    aten.log_sigmoid_backward.default: lambda d_y, x, _: d_y * (-x).sigmoid(),
    aten._softmax.default: lambda x, dim, _: x.softmax(dim),
    aten._log_softmax.default: lambda x, dim, _: x.log_softmax(dim),
    **{op: op for op in (aten.native_layer_norm.default, aten.native_layer_norm_backward.default)},
}
