"""The gated delta rule, the recurrence of Gated DeltaNet, over the examples of a packed batch.

Each head has a float32 state S, which starts at zero with each example. A token decays it, S = exp(g) S, corrects what
it holds for the token's key, S += beta k (v - k S), and reads y = q S.

T tokens, S segments, H value heads, G key heads, E key size, F value size. H / G neighbouring heads share a key head.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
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
    x = _widened(x)
    return (x * _inverse_norms(x)).repeat_interleave(v.shape[1] // x.shape[1], 1)[:, :, None]


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _inverse_norms(x: Tensor) -> Tensor:
    return (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() + _EPSILON).rsqrt()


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
    chunks: list[Run] = []
    last_chunks: list[int] = []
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
        solved = _SolvedTile(tile, inputs, states)
        solved.write(y, solved.outputs())
        states.update({chunk: solved.states[chunk] for chunk in tile.leaves})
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
            solved = _SolvedTile(tile, inputs, states)
            for gradient, piece in zip(gradients, solved.gradients(solved.read(d_y), d_states), strict=True):
                solved.write(gradient, piece)
        return None, *gradients


class _SolvedTile:
    """A tile's corrections U and states. Its tensors are (chunks, heads, C, ...), for chunks of up to C tokens.

    With D[i, j] the decay from token j of a chunk to token i, c the decay from the state S before it, and e that to its
    end:  (I + below_diagonal(beta K K' D)) U = beta (V - c K S),  Y = c Q S + (Q K' D) U,  next S = c[-1] S + K' (e U).
    """

    def __init__(self, tile: _Tile, inputs: Sequence[Tensor], earlier: dict[int, Tensor]) -> None:
        self._tile, self._lengths = tile, [chunk.tokens for chunk in tile.chunks.values()]
        self._size = size = max(self._lengths)
        q, k, v, log_decay, beta = map(self.read, inputs)
        self._sharing, self._beta = v.shape[1] // k.shape[1], beta[..., None]
        qk = torch.cat([q, k], 2)  # Most matmuls take both at once.
        self._inverse_norms = _inverse_norms(qk)
        self._unit = qk.mul_(self._inverse_norms)
        self._qk, products = (self._for_each_head(x) for x in (qk, qk @ qk[:, :, size:].mT))
        total = log_decay.cumsum(-1)[..., None]
        self._between = _exp(total - total.mT).tril_()
        self._from_state, self._to_end = _exp(total), _exp(total[:, :, -1:] - total)
        self._scores, self._overlaps = products.unflatten(2, (2, size)).mul_(self._between[:, :, None]).unbind(2)
        identity = torch.eye(size, dtype=v.dtype, device=v.device)
        self._inverse = torch.linalg.solve_triangular(
            self._beta * self._overlaps, identity, upper=False, unitriangular=True
        )

        self.states = {chunk: earlier[chunk] for chunk in tile.reads}
        self._errors, self._corrections = v.clone(memory_format=torch.contiguous_format), v.new_empty(v.shape)
        solver, needed = self._inverse * self._beta.mT, {*tile.leaves, *(run.parent for run in tile.chunks.values())}
        for n, (chunk, (_, parent)) in enumerate(tile.chunks.items()):
            keys, decay = self._qk[n, :, size:], self._from_state[n]
            if parent is not None:
                self._errors[n].addcmul_(torch.bmm(keys, self.states[parent]), decay, value=-1)
            corrections = torch.bmm(solver[n], self._errors[n], out=self._corrections[n])
            if chunk in needed:
                kept = None if parent is None else self.states[parent] * decay[:, -1:]
                self.states[chunk] = _add_product_(kept, keys.mT, self._to_end[n] * corrections)

    def outputs(self) -> Tensor:
        y = self._scores @ self._corrections
        for n, (_, parent) in enumerate(self._tile.chunks.values()):
            if parent is not None:
                y[n].addcmul_(torch.bmm(self._qk[n, :, : self._size], self.states[parent]), self._from_state[n])
        return y.mul_(self._qk.shape[-1] ** -0.5)

    def gradients(self, d_y: Tensor, d_states: dict[int, Tensor]) -> tuple[Tensor, ...]:
        """Of the five inputs. It takes its own chunks' states out of `d_states`, and adds to their parents'."""
        size, qk, corrections = self._size, self._qk, self._corrections
        d_y, keys = d_y * qk.shape[-1] ** -0.5, qk[:, :, size:]
        d_corrections, d_solved = self._scores.mT @ d_y, torch.empty_like(corrections)
        # A key reads states as a query does, and also writes them. The decays' gradient needs the two apart.
        d_reading, d_writing, d_end = torch.zeros_like(qk), keys.new_zeros(keys.shape), qk.new_zeros(qk.shape[:2])
        for n, (chunk, (_, parent)) in reversed(list(enumerate(self._tile.chunks.items()))):
            d_state, decay = d_states.pop(chunk, None), self._from_state[n]
            if d_state is not None:
                d_corrections[n].addcmul_(torch.bmm(keys[n], d_state), self._to_end[n])
                torch.bmm(self._to_end[n] * corrections[n], d_state.mT, out=d_writing[n])
                d_end[n] = torch.linalg.vecdot(self.states[chunk].flatten(1), d_state.flatten(1))
            torch.bmm(self._inverse[n].mT, d_corrections[n], out=d_solved[n])
            if parent is not None:
                d_read = torch.cat([d_y[n] * decay, d_solved[n] * (-self._beta[n] * decay)], 1)
                torch.bmm(d_read, self.states[parent].mT, out=d_reading[n])
                d_state = _add_product_(None if d_state is None else d_state.mul_(decay[:, -1:]), qk[n].mT, d_read)
                d_states[parent] = d_states[parent].add_(d_state) if parent in d_states else d_state

        d_overlaps = (d_solved @ corrections.mT).tril_(-1).neg_()
        d_beta = torch.linalg.vecdot(d_solved, self._errors) + torch.linalg.vecdot(d_overlaps, self._overlaps)
        d_products = torch.stack([d_y @ corrections.mT, d_overlaps * self._beta], 2)
        d_products = d_products.mul_(self._between[:, :, None]).flatten(2, 3)
        _add_product_(d_reading, d_products, keys)
        _add_product_(d_writing, d_products.mT, qk)
        as_query, as_reader = torch.linalg.vecdot(qk, d_reading).chunk(2, 2)
        as_writer = torch.linalg.vecdot(keys, d_writing)
        d_log_decay = (as_query + as_reader - as_writer).flip(2).cumsum(2).flip(2) + d_end[..., None]
        d_reading[:, :, size:] += d_writing
        d_unit, along = map(self._for_each_key_head, (d_reading, torch.cat([as_query, as_reader + as_writer], 2)))
        d_q, d_k = d_unit.addcmul_(self._unit, along[..., None], value=-1).mul_(self._inverse_norms).chunk(2, 2)
        return d_q, d_k, d_solved.mul_(self._beta), d_log_decay, d_beta

    def read(self, x: Tensor) -> Tensor:
        """(T, heads, ...) -> the tile's layout. Tokens of zeros fill a short chunk, and leave its state as it is."""
        x = x[self._tile.rows]
        if min(self._lengths) < self._size:
            zeros = x.new_zeros(self._size, *x.shape[1:])
            x = torch.cat([part for piece in x.split(self._lengths) for part in (piece, zeros[len(piece) :])])
        return _widened(x).unflatten(0, (-1, self._size)).transpose(1, 2)

    def write(self, target: Tensor, x: Tensor) -> None:
        """The inverse of `read`. Chunks of one length that follow each other take one copy."""
        row, chunk = self._tile.rows.start, 0
        for tokens, alike in itertools.groupby(self._lengths):
            count = len(list(alike))
            rows = target[row : (row := row + count * tokens)].unflatten(0, (count, tokens))
            rows.copy_(x[chunk : (chunk := chunk + count), :, :tokens].transpose(1, 2))

    def _for_each_head(self, x: Tensor) -> Tensor:
        return x if self._sharing == 1 else x.repeat_interleave(self._sharing, 1)

    def _for_each_key_head(self, x: Tensor) -> Tensor:
        return x if self._sharing == 1 else x.unflatten(1, (-1, self._sharing)).sum(2)


def _add_product_(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    if total is None:
        return left @ right
    total.flatten(0, -3).baddbmm_(left.flatten(0, -3), right.flatten(0, -3))
    return total


def _exp(log_decay: Tensor) -> Tensor:
    """Above the diagonal of D it is given positive values, which may overflow."""
    return log_decay.clamp(_NEGLIGIBLE, 0).exp_().masked_fill_(log_decay <= _NEGLIGIBLE, 0)


class _Traced(torch.autograd.Function):
    """On the meta device: what the scan saves and allocates, in a number of ops that does not grow with the tokens."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        _, k, v, *_ = inputs
        states = v.new_empty((len(v) // math.prod(_CPU_SIZES), v.shape[1], k.shape[2], v.shape[2]), dtype=torch.float32)
        ctx.save_for_backward(*inputs, states)
        y = v.new_empty(v.shape)
        _Traced.hold_workspace(k, v, 1 / 2)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, ...]:
        inputs = ctx.saved_tensors[:5]
        gradients = tuple(x.new_empty(x.shape) for x in inputs)
        _Traced.hold_workspace(inputs[1], inputs[2], 1)
        return gradients

    @staticmethod
    def hold_workspace(k: Tensor, v: Tensor, share: float) -> None:
        """Each form's in turn. For a head and token, that is some states per chunk and some rows of keys and values."""
        (tokens, heads, width), size = v.shape, k.shape[2]
        state, row = size * width / _GPU_SIZES[0], (size + width) / 2
        v.new_empty(int(share * tokens * heads * (2 * state + 8 * row)))  # fla's, for all tokens at once
        v.new_empty(int(share * math.prod(_GPU_SIZES) * heads * (state + 22 * row)), dtype=torch.float32)
