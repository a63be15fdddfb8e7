"""The gated delta rule, the recurrence of Gated DeltaNet, over the examples of a packed batch.

Each head has a float32 state S, which starts at zero with each example. A token decays it, S = exp(g) S, corrects what
it holds for the token's key, S += beta k (v - k S), and reads y = q S.

T tokens, S segments, H value heads, G key heads, E key size, F value size. H / G neighbouring heads share a key head.
"""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from litlora.batch import Batch
from litlora.ops.attention import gather_rows, segment_of_each_token
from litlora.ops.kernels import uses

_EPSILON = 1e-6
_NEGLIGIBLE = -30.0  # A lower log-decay leaves nothing that float32 can hold, and would make slow subnormal numbers.
# The tokens of a chunk, and the chunks of a tile. A CPU wants little arithmetic, and a GPU few launches.
_CPU_SIZES, _GPU_SIZES = (32, 8), (64, 16)


class Run(NamedTuple):
    """Consecutive tokens with no fork among them."""

    tokens: int
    parent: int | None  # The run whose final state it starts from. Row n of a cache is -1 - n, and None is zeros


def gated_delta_rule_reference(
    q: Tensor,  # (T, G, E), before its L2 norm
    k: Tensor,  # as q
    v: Tensor,  # (T, H, F)
    log_decay: Tensor,  # (T, H)
    beta: Tensor,  # (T, H)
    batch: Batch,
) -> Tensor:  # (T, H, F)
    """A token at a time, and each segment from the first token of its example."""
    keys = range(len(q)) if batch.key_index is None else batch.key_index.tolist()
    q, k, y = _by_value_head(q, v) * q.shape[2] ** -0.5, _by_value_head(k, v), []
    for (tokens, seen), first in zip(batch.segments, batch.key_bounds.tolist(), strict=False):
        state, outputs = k.new_zeros(v.shape[1], k.shape[3], v.shape[2]), []
        for t in keys[first : first + seen]:
            state = state * log_decay[t, :, None, None].exp()
            state = state + beta[t, :, None, None] * k[t].mT * (v[t, :, None] - k[t] @ state)
            outputs.append((q[t] @ state)[:, 0])
        y += outputs[seen - tokens :]
    return torch.stack(y).to(v.dtype)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    batch: Batch,
    states: Tensor | None = None,  # (S, H, E, F), of a cache
) -> Tensor:
    """A segment with a past starts from its row of `states`, and every segment leaves its final state there."""
    if v.is_meta:
        return _Traced.apply(q, k, v, log_decay, beta)
    if not uses("delta_rule", v.device, v.dtype, k.shape[2], v.shape[2]):
        return torch_delta_rule(q, k, v, log_decay, beta, batch, states)
    from litlora.ops.triton import scan

    run = functools.partial(_over_batch, scan.fla_scan, batch, states)
    if batch.key_index is None or not torch.is_grad_enabled():
        return run(q, k, v, log_decay, beta)
    # Or the kernels would save a state for every segment, or inputs for every key.
    return checkpoint(run, q, k, v, log_decay, beta, use_reentrant=False, preserve_rng_state=False)


def torch_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, batch: Batch, states: Tensor | None = None
) -> Tensor:
    """From batched matmuls over chunks of tokens, for every device."""
    return _over_batch(_scan, batch, states, q, k, v, log_decay, beta)


def gated_delta_step(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor) -> Tensor:
    """Decoding: one token for each row of `states`, which are updated in place."""
    if not uses("decode", v.device):
        return gated_delta_step_reference(q, k, v, log_decay, beta, states)
    from litlora.ops.triton import decode

    return decode.gated_delta_step(q, k, v, log_decay, beta, states, _EPSILON)


def gated_delta_step_reference(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor
) -> Tensor:
    q, k = _by_value_head(q, v), _by_value_head(k, v)
    states.mul_(log_decay.exp()[..., None, None])
    states.addcmul_(k.mT, beta[..., None, None] * (v[:, :, None] - k @ states))
    return ((q @ states)[:, :, 0] * q.shape[-1] ** -0.5).to(v.dtype)


def _by_value_head(x: Tensor, v: Tensor) -> Tensor:  # (T, G, E) -> (T, H, 1, E), normalised
    return _unit(x).repeat_interleave(v.shape[1] // x.shape[1], 1)[:, :, None]


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _unit(x: Tensor) -> Tensor:
    x = _widened(x)
    return x * (x.square().sum(-1, keepdim=True) + _EPSILON).rsqrt()


def split_into_runs(batch: Batch, cached: bool = False) -> list[Run]:
    """The segments, cut wherever another forks off. A shared prefix is a beginning of the previous segment's keys."""
    if cached:
        assert batch.key_index is None
        return [Run(tokens, -1 - row if keys > tokens else None) for row, (tokens, keys) in enumerate(batch.segments)]
    follows: dict[int, int] = {}  # For a segment's first token: the end of the tokens that it continues
    path: list[tuple[int, int]] = []  # The first position and first token of each segment that the latest one reads
    bounds = [0, *itertools.accumulate(tokens for tokens, _ in batch.segments)]
    for first, (tokens, keys) in zip(bounds, batch.segments, strict=False):
        past = keys - tokens
        del path[bisect.bisect_left(path, (past, 0)) :]
        if past:
            assert batch.key_index is not None, "a segment's past is neither in the batch nor in a cache"
            follows[first] = path[-1][1] + past - path[-1][0]
        path.append((past, first))
    cuts, firsts = sorted({*bounds, *follows.values()}), set(bounds)
    ending_at = {end: run for run, end in enumerate(cuts[1:])}
    return [
        Run(end - first, ending_at.get(follows.get(first, 0) if first in firsts else first))
        for first, end in itertools.pairwise(cuts)
    ]


def _over_batch(scan: Callable[..., Tensor], batch: Batch, states: Tensor | None, *inputs: Tensor) -> Tensor:
    """A CUDA graph can't follow `segments`. So a fixed shape is one run, with a decay to nothing between examples.

    There a shared prefix is scanned again for each segment that reads it, as attention reads its keys again.
    """
    if not batch.fixed_shape or states is not None:
        return scan(inputs, split_into_runs(batch, cached=states is not None), states)
    q, k, v, log_decay, beta = inputs
    inputs = q, k, v, log_decay.masked_fill(batch.positions[:, None] == 0, _NEGLIGIBLE), beta
    if batch.key_index is None:
        return scan(inputs, None, None)
    y = scan([gather_rows(x, batch.key_index) for x in inputs], None, None)
    segments, offsets = segment_of_each_token(batch)
    return y.index_select(0, (batch.key_bounds[1:] - batch.token_bounds.diff())[segments] + offsets)


def _scan(inputs: Sequence[Tensor], runs: Sequence[Run] | None, states: Tensor | None) -> Tensor:
    """Without `runs`, all tokens are one."""
    runs = runs or [Run(len(inputs[0]), None)]
    size, per_tile = _CPU_SIZES if inputs[0].is_cpu else _GPU_SIZES
    chunks, last_chunks = [], []
    for tokens, parent in runs:
        parent = parent if parent is None or parent < 0 else last_chunks[parent]
        for first in range(0, tokens, size):
            chunks.append(Run(min(size, tokens - first), parent))
            parent = len(chunks) - 1
        last_chunks.append(len(chunks) - 1)
    tiles = _tiles(chunks, per_tile, last_chunks if states is not None else [])
    if states is None:
        return _Scan.apply(tiles, *inputs)
    known = {-1 - row: state for row, state in enumerate(states)}
    y = _forward(tiles, inputs, known)
    states[: len(runs)] = torch.stack([known[chunk] for chunk in last_chunks])
    return y


class _Tile(NamedTuple):
    """Consecutive chunks that are computed together. A chunk is a run that is short enough for dense matmuls."""

    rows: slice
    chunks: dict[int, Run]
    reads: list[int]  # The chunks before it whose final states it needs
    leaves: list[int]  # Its own chunks whose final states are needed later


def _tiles(chunks: list[Run], per_tile: int, wanted: list[int]) -> list[_Tile]:
    last_reader = {parent: index for index, (_, parent) in enumerate(chunks)} | dict.fromkeys(wanted, len(chunks))
    tiles, row = [], 0
    for first in range(0, len(chunks), per_tile):
        own = dict(enumerate(chunks[first : first + per_tile], first))
        rows = slice(row, row := row + sum(chunk.tokens for chunk in own.values()))
        reads = sorted({parent for _, parent in own.values() if parent is not None and parent < first})
        tiles.append(_Tile(rows, own, reads, [index for index in own if last_reader.get(index, 0) > max(own)]))
    return tiles


def _forward(tiles: list[_Tile], inputs: Sequence[Tensor], states: dict[int, Tensor]) -> Tensor:
    """Adds to `states` those that pass from one tile to another."""
    y = inputs[2].new_empty(inputs[2].shape)
    for tile in tiles:
        y[tile.rows], *left = _scan_tile(tile, [x[tile.rows] for x in inputs], [states[i] for i in tile.reads])
        states.update(zip(tile.leaves, left, strict=True))
    return y


class _Scan(torch.autograd.Function):
    """Saves the inputs and the states between tiles. The backward pass recomputes one tile at a time."""

    @staticmethod
    def forward(ctx: Any, tiles: list[_Tile], *inputs: Tensor) -> Tensor:
        states: dict[int, Tensor] = {}
        y = _forward(tiles, inputs, states)
        ctx.save_for_backward(*inputs, *states.values())
        ctx.tiles, ctx.saved_chunks = tiles, list(states)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        inputs, states = saved[:5], dict(zip(ctx.saved_chunks, saved[5:], strict=True))
        gradients = [x.new_empty(x.shape) for x in inputs]
        d_states: dict[int, Tensor] = {}
        for tile in reversed(ctx.tiles):
            own = [x[tile.rows].detach().requires_grad_() for x in inputs]
            read = [states[chunk].detach().requires_grad_() for chunk in tile.reads]
            with torch.enable_grad():
                results = _scan_tile(tile, own, read)
            found = torch.autograd.grad(results, own + read, [d_y[tile.rows], *map(d_states.pop, tile.leaves)])
            for gradient, piece in zip(gradients, found, strict=False):
                gradient[tile.rows] = piece
            for chunk, d_state in zip(tile.reads, found[5:], strict=True):
                d_states[chunk] = d_states[chunk] + d_state if chunk in d_states else d_state
        return None, *gradients


def _scan_tile(tile: _Tile, inputs: Sequence[Tensor], read: Sequence[Tensor]) -> list[Tensor]:
    """The tile's outputs, then the states that it leaves.

    With D[i, j] the decay from token j of a chunk to token i, and c that from the state S before it, the corrections U
    solve (I + below_diagonal(beta K K' D)) U = beta (V - c K S), and the outputs are c Q S + (Q K' D) U.
    """
    lengths = [chunk.tokens for chunk in tile.chunks.values()]
    size = max(lengths)
    q, k, v, log_decay, beta = (_by_chunk(_widened(x), lengths, size) for x in inputs)  # (chunks, heads, size, ...)
    qk = torch.cat([_unit(q) * q.shape[-1] ** -0.5, k := _unit(k)], 2)
    products = qk @ k.mT
    if (sharing := v.shape[1] // k.shape[1]) > 1:
        qk, products = qk.repeat_interleave(sharing, 1), products.repeat_interleave(sharing, 1)
    total = log_decay.cumsum(-1)[..., None]
    future = total.new_full((size, size), -torch.inf).triu(1)
    between, from_state, to_end = _exp(total - total.mT + future), _exp(total), _exp(total[:, :, -1:] - total)
    scores, overlaps = (part * between for part in products.chunk(2, 2))
    solver = torch.linalg.solve_triangular(
        beta[..., None] * overlaps, beta.diag_embed(), upper=False, unitriangular=True
    )

    states, outputs = dict(zip(tile.reads, read, strict=True)), []
    needed = {*tile.leaves, *(chunk.parent for chunk in tile.chunks.values())}
    by_chunk = zip(tile.chunks.items(), qk, v, scores, solver, from_state, to_end, strict=True)
    for (index, chunk), own_qk, values, own_scores, own_solver, decay, remaining in by_chunk:
        state = None if chunk.parent is None else states[chunk.parent]
        if state is None:
            corrections = torch.bmm(own_solver, values)
            outputs.append(torch.bmm(own_scores, corrections))
        else:
            recalled, expected = (torch.bmm(own_qk, state).unflatten(1, (2, size)) * decay[:, None]).unbind(1)
            corrections = torch.bmm(own_solver, values - expected)
            outputs.append(torch.baddbmm(recalled, own_scores, corrections))
        if index in needed:
            written = own_qk[:, size:].mT, remaining * corrections
            states[index] = torch.bmm(*written) if state is None else torch.baddbmm(state * decay[:, -1:], *written)
    y = torch.cat([output.transpose(0, 1)[:tokens] for output, tokens in zip(outputs, lengths, strict=True)])
    return [y.to(inputs[2].dtype), *(states[index] for index in tile.leaves)]


def _by_chunk(x: Tensor, lengths: list[int], size: int) -> Tensor:
    """(tokens, heads, ...) -> (chunks, heads, size, ...). A token of zeros leaves the state as it is."""
    if min(lengths) < size:
        zeros = x.new_zeros(size, *x.shape[1:])
        x = torch.cat([part for piece in x.split(lengths) for part in (piece, zeros[len(piece) :])])
    return x.unflatten(0, (-1, size)).transpose(1, 2).contiguous()


def _exp(log_decay: Tensor) -> Tensor:
    return F.threshold(log_decay, _NEGLIGIBLE, -torch.inf).exp()


class _Traced(torch.autograd.Function):
    """On the meta device: what the scan saves and allocates, in a number of ops that does not grow with the tokens."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        _, k, v, *_ = inputs
        (tokens, heads, width), (size, per_tile) = v.shape, _CPU_SIZES
        states = v.new_empty((tokens // (size * per_tile), heads, k.shape[2], width), dtype=torch.float32)
        ctx.save_for_backward(*inputs, states)
        return v.new_empty(v.shape)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.new_empty(x.shape) for x in ctx.saved_tensors[:5])
