import pytest
import torch

from litlora.batch import Batch, Piece
from litlora.ops.attention import attention
from litlora.ops.kernels import set_use
from litlora.planner.tracing import LiveBytes
from tests import tiny
from tests.flash_stand_in import flash_on_the_cpu

HEADS, GROUPS, HEAD_SIZE, SCALE = 6, 2, 16, 0.2
PACKINGS = {
    "apart": {"share_prefixes": False},
    "shared": {},
    "shared and padded": {"padded": True},
}


def by_definition(q, k, v, batch, window, cap=None, sinks=None):
    """One query at a time."""
    keys = torch.arange(len(k)) if batch.key_index is None else batch.key_index
    k, v, mixed = k.repeat_interleave(HEADS // GROUPS, 1), v.repeat_interleave(HEADS // GROUPS, 1), []
    for (tokens, count), start in zip(batch.segments, batch.key_bounds.tolist(), strict=False):
        for end in range(count - tokens, count):
            seen = keys[start : start + end + 1][-(window or count) :]
            scores = torch.einsum("hd,khd->hk", q[len(mixed)], k[seen]) * SCALE
            scores = scores if cap is None else cap * torch.tanh(scores / cap)
            weights = (scores if sinks is None else torch.cat([scores, sinks[:, None]], 1)).softmax(-1)[:, : len(seen)]
            mixed.append(torch.einsum("hk,khd->hd", weights, v[seen]))
    return torch.stack(mixed)


def inputs(packing, lengths=(300, 2, 42, 75, 41)):
    batch, _ = tiny.one_batch(tiny.random_examples(lengths, shared=40), **PACKINGS[packing])
    assert (batch.key_index is None) == (packing == "apart")
    return batch, [torch.randn(len(batch.tokens), n, HEAD_SIZE, requires_grad=True) for n in (HEADS, GROUPS, GROUPS)]


@pytest.mark.parametrize(("window", "cap"), [(None, None), (9, None), (150, None), (150, 1.5)])
@pytest.mark.parametrize("packing", PACKINGS)
def test_the_kernel_of_each_device_and_dtype(compare, packing, window, cap):
    batch, qkv = inputs(packing)
    compare(
        lambda q, k, v: attention(q, k, v, batch.to(q.device), window, SCALE, cap),
        lambda q, k, v: by_definition(q, k, v, batch, window, cap),
        *qkv,
    )


@pytest.mark.parametrize(
    ("packing", "window", "cap"), [("apart", 9, 1.5), ("shared", 9, None), ("shared and padded", None, None)]
)
def test_sinks(compare, packing, window, cap):
    batch, qkv = inputs(packing, (140, 2, 42))
    compare(
        lambda q, k, v, sinks: attention(q, k, v, batch.to(q.device), window, SCALE, cap, sinks),
        lambda q, k, v, sinks: by_definition(q, k, v, batch, window, cap, sinks),
        *qkv,
        torch.linspace(-1, 4, HEADS, requires_grad=True),
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("window", [None, 9])
def test_sinks_while_decoding(device, window):
    (q, k, v), sinks = inputs("apart", (31,))[1], torch.linspace(-1, 4, HEADS)
    expected = by_definition(q, k, v, tiny.prompt_batch(range(30)), window, None, sinks)[[29, 4]]
    dtype = torch.float16 if device == "cuda" else torch.float32
    k, v = (t.transpose(0, 1).expand(2, -1, -1, -1).contiguous() for t in (k, v))
    q, k, v, sinks = (t.detach().to(device, dtype) for t in (q[[29, 4]], k, v, sinks))
    batch = Batch.of_pieces([Piece([0], past, 30) for past in (29, 4)]).to(q.device)
    result = attention(q, k, v, batch, window, SCALE, None, sinks)
    torch.testing.assert_close(result.cpu().float(), expected, atol=20 * torch.finfo(dtype).eps, rtol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("size", "sinks"), [(512, False), (8, True)])
def test_sinks_and_wide_heads_never_hold_all_scores(device, size, sinks):
    tokens, largest = 640, []

    class Sizes(LiveBytes):
        def count(self, op, inputs, outputs):
            largest.extend(tensor.numel() for tensor in outputs)

    q, k, v = (torch.randn(tokens, n, size).to(device).requires_grad_() for n in (2, 1, 1))
    batch, sinks = tiny.prompt_batch(range(tokens)).to(q.device), q.new_zeros(2) if sinks else None
    with Sizes():
        attention(q, k, v, batch, None, SCALE, None, sinks).sum().backward()
    assert max(largest) < 2 * tokens**2


@pytest.mark.parametrize("window", [None, 9])
@pytest.mark.parametrize("packing", PACKINGS)
def test_what_is_passed_to_the_flash_kernel(packing, window, monkeypatch):
    batch, qkv = inputs(packing)
    expected = by_definition(*qkv, batch, window)
    with flash_on_the_cpu(monkeypatch):
        set_use("flash_attention", tiny.CPU, torch.float32, HEAD_SIZE, used=True)
        result = attention(*qkv, batch, window, SCALE)
        gradients = torch.autograd.grad(result.square().sum(), qkv)
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected.square().sum(), qkv), atol=1e-4, rtol=1e-4)
