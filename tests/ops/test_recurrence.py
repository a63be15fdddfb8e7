"""The scan and the convolution, which both restart at each example and fork at shared prefixes."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from litlora.batch import Batch, Piece
from litlora.ops import scan
from litlora.ops.convolution import causal_convolution, causal_convolution_reference, convolution_step
from litlora.ops.kernels import uses
from litlora.ops.scan import gated_delta_rule, gated_delta_rule_reference, gated_delta_step, torch_delta_rule
from litlora.planner.tracing import LiveBytes
from tests import tiny

HEADS, KEY_HEADS, KEY_SIZE, VALUE_SIZE, CHANNELS = 4, 2, 16, 24, 5
PACKINGS = {
    "apart": {"share_prefixes": False},
    "apart and padded": {"share_prefixes": False, "padded": True},
    "shared": {},
    "shared and padded": {"padded": True},
}


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    torch.manual_seed(0)
    for name in ("_CPU_SIZES", "_GPU_SIZES"):
        monkeypatch.setattr(scan, name, (16, 3))


def tree(packing, seed=0):
    """Each example continues an earlier one from anywhere: forks nest, coincide and lie one token apart."""
    rng = np.random.default_rng(seed)
    sequences = [rng.integers(256, size=length) for length in (70, 2)]
    for parent, shared, own in ((0, 40, 9), (2, 41, 3), (0, 40, 20), (0, 16, 2), (5, 18, 0), (0, 69, 2), (3, 42, 2)):
        sequences.append(np.concatenate([sequences[parent][:shared], rng.integers(256, size=own)]))
    batch, _ = tiny.one_batch(tiny.as_examples(sequences), **PACKINGS[packing])
    assert (batch.key_index is None) == packing.startswith("apart")
    return batch


def as_replayed(batch, device):
    """A CUDA graph keeps the segments of another batch."""
    return (replace(batch, segments=()) if batch.fixed_shape else batch).to(device)


def real_tokens(batch):
    """Padding has position 0, as the first token of an example does, but then so does the token after it."""
    return int(batch.positions.nonzero()[-1]) + 1 if batch.fixed_shape else len(batch.tokens)


def scan_inputs(tokens):
    q, k = torch.randn(2, tokens, KEY_HEADS, KEY_SIZE)
    log_decay = -torch.rand(tokens, HEADS) * torch.tensor([0.001, 0.1, 1, 20])
    inputs = q, k, torch.randn(tokens, HEADS, VALUE_SIZE), log_decay, torch.rand(tokens, HEADS)
    return [x.clone().requires_grad_() for x in inputs]


@pytest.mark.parametrize("packing", PACKINGS)
def test_the_scan_matches_the_recurrence(compare, packing):
    batch = tree(packing)
    compare(
        lambda *inputs: torch_delta_rule(*inputs, as_replayed(batch, inputs[0].device))[: real_tokens(batch)],
        lambda *inputs: gated_delta_rule_reference(*inputs, batch)[: real_tokens(batch)],
        *scan_inputs(len(batch.tokens)),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("packing", ["shared", "shared and padded"])
def test_flas_kernels_match_the_recurrence(packing):
    batch, device = tree(packing), torch.device("cuda", 0)
    if not uses("delta_rule", device, torch.bfloat16, KEY_SIZE, VALUE_SIZE):
        pytest.skip("this GPU or installation lacks them")
    inputs = scan_inputs(len(batch.tokens))
    on_device = [x.to(device, torch.float32 if x is inputs[3] else torch.bfloat16) for x in inputs]
    ours = gated_delta_rule(*on_device, as_replayed(batch, device)).cpu().float()
    assert_same_with_gradients(
        *(y[: real_tokens(batch)] for y in (ours, gated_delta_rule_reference(*inputs, batch))), inputs, 2e-2
    )


def assert_same_with_gradients(ours, expected, inputs, tolerance):
    factors = torch.randn_like(ours)
    outcomes = ((y, *torch.autograd.grad(y, inputs, factors)) for y in (ours, expected))
    for result, wanted in zip(*outcomes, strict=True):
        assert (result - wanted).norm() < tolerance * wanted.norm()


@pytest.fixture
def fla_stand_in(monkeypatch):
    """Compiling fla's kernels is slow. This stands in for them on a CPU, so that what surrounds them is always run."""

    def chunk_gated_delta_rule(*inputs, cu_seqlens, chunk_indices, initial_state, output_final_state, **_):
        lengths = cu_seqlens.diff().tolist()
        assert chunk_indices.tolist() == [
            [row, first // 64] for row, n in enumerate(lengths) for first in range(0, n, 64)
        ]
        q, k, v, log_decay, beta = (x[0] for x in inputs)
        q, k = (F.normalize(x, dim=-1).repeat_interleave(HEADS // KEY_HEADS, 1)[:, :, None] for x in (q, k))
        y, states = (
            [],
            [*(torch.zeros(len(lengths), HEADS, KEY_SIZE, VALUE_SIZE) if initial_state is None else initial_state)],
        )
        for t, row in enumerate(np.repeat(range(len(lengths)), lengths)):
            state = states[row] * log_decay[t, :, None, None].exp()
            states[row] = state + beta[t, :, None, None] * k[t].mT * (v[t, :, None] - k[t] @ state)
            y.append((q[t] @ states[row])[:, 0] * KEY_SIZE**-0.5)
        return torch.stack(y)[None], torch.stack(states) if output_final_state else None

    kernels = SimpleNamespace(chunk_gated_delta_rule=chunk_gated_delta_rule)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", kernels)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr("litlora.ops.kernels._in_use", {("delta_rule", tiny.CPU, torch.float32, KEY_SIZE, VALUE_SIZE)})


@pytest.mark.parametrize("packing", ["apart", "shared"])
def test_forks_become_one_call_of_fla_for_each_level(fla_stand_in, packing):
    batch = tree(packing)
    inputs = scan_inputs(len(batch.tokens))
    assert_same_with_gradients(gated_delta_rule(*inputs, batch), torch_delta_rule(*inputs, batch), inputs, 1e-5)


def test_the_recurrence_is_that_of_transformers():
    qwen = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    q, k, v, log_decay, beta = inputs = scan_inputs(70)
    q, k = (x.repeat_interleave(HEADS // KEY_HEADS, 1) for x in (q, k))
    theirs = (x[None] for x in (q, k, v, log_decay, beta))
    expected = qwen.torch_chunk_gated_delta_rule(*theirs, use_qk_l2norm_in_kernel=True)[0][0]
    torch.testing.assert_close(gated_delta_rule_reference(*inputs, tiny.prompt_batch(range(70))), expected)


@pytest.mark.parametrize("seed", range(20))
def test_runs_lead_back_through_each_segments_keys(seed):
    batch = tree("shared", seed)
    paths, first = [], 0
    for tokens, parent in scan.split_into_runs(batch):
        paths.append([*([] if parent is None else paths[parent]), *range(first, first := first + tokens)])
    for keys in batch.key_index.split([keys for _, keys in batch.segments]):
        assert keys.tolist() in paths


@pytest.mark.parametrize(("taps", "dilation"), [(4, 1), (3, 3)])
@pytest.mark.parametrize("packing", PACKINGS)
def test_the_convolution_matches_torchs(compare, packing, taps, dilation):
    batch, settings = tree(packing), {"silu": dilation == 1, "dilation": dilation}
    compare(
        lambda x, weight, bias: causal_convolution(x, weight, as_replayed(batch, x.device), bias=bias, **settings),
        lambda x, weight, bias: causal_convolution_reference(x, weight, batch, bias=bias, **settings),
        *(
            torch.randn(shape, requires_grad=True)
            for shape in ((len(batch.tokens), CHANNELS), (CHANNELS, taps), CHANNELS)
        ),
    )


@pytest.mark.parametrize(
    ("op", "device"),
    [(op, "cpu") for op in ("scan", "fla", "convolution")]
    + [pytest.param(op, "cuda", marks=pytest.mark.gpu) for op in ("scan", "convolution")],
)
@torch.no_grad()
def test_a_cache_continues_where_it_stopped(op, device, request):
    """Two sequences are read in pieces, one of them shorter than the convolution's reach, and then decoded."""
    whole, weight = Batch.of_pieces([Piece(range(80), 0, 80)] * 2), torch.randn(CHANNELS, 3)
    if op == "fla":
        request.getfixturevalue("fla_stand_in")
    if op != "convolution":
        inputs, cache = scan_inputs(160), torch.full((2, HEADS, KEY_SIZE, VALUE_SIZE), torch.nan)
        expected, prefill, step = gated_delta_rule_reference(*inputs, whole), gated_delta_rule, gated_delta_step
    else:
        inputs, cache = [torch.randn(160, CHANNELS)], torch.full((2, 4, CHANNELS), torch.nan)
        expected, weight = causal_convolution_reference(*inputs, weight, whole, dilation=2), weight.to(device)
        prefill = lambda x, *others: causal_convolution(x, weight, *others, dilation=2)  # noqa: E731
        step = lambda x, tails: convolution_step(x, weight, tails, dilation=2)  # noqa: E731
    cache, read = cache.to(device), [0, 0]
    for counts in ((70, 2), (1, 1), (3, 60), None, None):
        pieces = [Piece(range(count), past, 80) for count, past in zip(counts or (1, 1), read, strict=True)]
        rows = [80 * row + past + token for row, (tokens, past, _) in enumerate(pieces) for token in tokens]
        given = [x[rows].to(device) for x in inputs]
        y = prefill(*given, Batch.of_pieces(pieces).to(cache.device), cache) if counts else step(*given, cache)
        torch.testing.assert_close(y.cpu(), expected[rows])
        read = [past + len(tokens) for tokens, past, _ in pieces]


def test_the_backward_pass_keeps_little_more_than_the_inputs(monkeypatch):
    monkeypatch.undo()
    tokens, saved = 1024, {}
    for device in ("cpu", "meta"):
        inputs, batch = [x.to(device) for x in scan_inputs(tokens)], tiny.prompt_batch(range(tokens))
        with LiveBytes() as counter:
            x = causal_convolution(inputs[2].flatten(1), inputs[0].new_ones(HEADS * VALUE_SIZE, 4).detach(), batch)
            y = gated_delta_rule(*inputs[:2], F.silu(x).view_as(inputs[2]), *inputs[3:], batch)
            saved[device] = counter.live / y.nbytes
            torch.autograd.grad(y.sum(), inputs)
    assert saved["cpu"] <= saved["meta"] < 3.2  # The results of the convolution, SiLU and the scan
