"""What lies between a block's matmuls while decoding. For a few tokens, a kernel's launch costs more than its work."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from litlora.batch import Batch
from litlora.ops.activation import SWIGLU_LIMIT, SWIGLU_SLOPE
from litlora.ops.triton.softmax import tanh

_COLUMNS, _STATE_COLUMNS = 1024, 32
_LIMIT, _SLOPE = tl.constexpr(SWIGLU_LIMIT), tl.constexpr(SWIGLU_SLOPE)
_KEY_TILE = 2**13  # Elements. Two tiles each of keys and values fit the 99 KiB of shared memory that every card has.


@triton.jit
def _rotated(
    x: tl.tensor, place: tl.tensor, valid: tl.tensor, cos: tl.tensor, sin: tl.tensor, PAIRS: tl.constexpr
) -> tl.tensor:
    own = tl.load(x + place, valid, 0.0)
    if cos is not None:
        angle, paired = tl.program_id(0) * PAIRS + place % PAIRS, place < 2 * PAIRS
        other = tl.load(x + (place + PAIRS) % (2 * PAIRS), valid, 0.0).to(tl.float32) * tl.load(sin + angle)
        rotated = own.to(tl.float32) * tl.load(cos + angle) + tl.where(place < PAIRS, -other, other)
        own = tl.where(paired, rotated.to(own.dtype), own)
    return own


@triton.jit(do_not_specialize=["capacity"])
def rotate_and_cache_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    keys: tl.tensor, values: tl.tensor, positions: tl.tensor, rotated_q: tl.tensor, capacity: tl.tensor,
    q_row: tl.tensor, q_head: tl.tensor, k_row: tl.tensor, k_head: tl.tensor, v_row: tl.tensor, v_head: tl.tensor,
    SHARING: tl.constexpr, E: tl.constexpr, PAIRS: tl.constexpr, PADDED_SHARING: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one row's key-value head, and the SHARING query heads that read it."""
    row, group, groups = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    place, member = tl.arange(0, PADDED)[None, :], tl.arange(0, PADDED_SHARING)[:, None]
    head, valid = group * SHARING + member, (member < SHARING) & (place < E)
    queries = _rotated(q + row * q_row + head * q_head, place, valid, cos, sin, PAIRS)
    tl.store(rotated_q + (row * groups * SHARING + head) * E + place, queries, valid)
    slot = ((row * groups + group).to(tl.int64) * capacity + tl.load(positions + row)) * E + place
    tl.store(keys + slot, _rotated(k + row * k_row + group * k_head, place, place < E, cos, sin, PAIRS), place < E)
    tl.store(values + slot, tl.load(v + row * v_row + group * v_head + place, place < E), place < E)


def rotate_and_cache(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor | None, sin: Tensor | None, keys: Tensor, values: Tensor, at: Tensor
) -> Tensor:
    """`q`, `k` and `v` may be views of one matmul's result, as long as each head is contiguous."""
    (rows, groups, size), sharing = k.shape, q.shape[1] // k.shape[1]
    rotated = torch.empty_like(q, memory_format=torch.contiguous_format)
    rotate_and_cache_kernel[rows, groups](
        *(q, k, v, cos, sin, keys, values, at, rotated, keys.shape[2]),
        *(stride for part in (q, k, v) for stride in part.stride()[:2]),
        *(sharing, size, 0 if cos is None else cos.shape[-1], *map(triton.next_power_of_2, (sharing, size))),
        enable_fp_fusion=False,
    )
    return rotated


@triton.jit
def attention_kernel(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, positions: tl.tensor, y: tl.tensor, head_stride: tl.tensor,
    sinks: tl.tensor, window: tl.tensor, scale: tl.tensor, CAP: tl.constexpr,
    SHARING: tl.constexpr, E: tl.constexpr, PADDED_SHARING: tl.constexpr, PADDED: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Programs are as above. Each reads only the keys that its row sees, however large the KV cache is."""
    own = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)).to(tl.int64)
    place, member = tl.arange(0, PADDED)[None, :], tl.arange(0, PADDED_SHARING)[:, None]
    heads, valid = (own * SHARING + member) * E + place, (member < SHARING) & (place < E)
    queries, end = tl.load(q + heads, valid, 0.0), tl.load(positions + tl.program_id(0)).to(tl.int32) + 1
    top, total = tl.full((PADDED_SHARING,), -float("inf"), tl.float32), tl.zeros((PADDED_SHARING,), tl.float32)
    if sinks is not None:
        members = tl.arange(0, PADDED_SHARING)
        top = tl.load(sinks + tl.program_id(1) * SHARING + members, members < SHARING, 0.0).to(tl.float32)
        total += 1.0
    result = tl.zeros((PADDED_SHARING, PADDED), tl.float32)
    for first in range(tl.maximum(end - window, 0), end, KEYS):
        seen = first + tl.arange(0, KEYS)
        tile, inside = own * head_stride + seen[:, None] * E + place, (seen[:, None] < end) & (place < E)
        scores = tl.dot(queries, tl.trans(tl.load(keys + tile, inside, 0.0))) * scale
        if CAP is not None:
            scores = tanh(scores / CAP) * CAP
        scores = tl.where(seen[None, :] < end, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        top, total = new_top, total * shrink + tl.sum(weights, 1)
        result = tl.dot(weights.to(queries.dtype), tl.load(values + tile, inside, 0.0), result * shrink[:, None])
    tl.store(y + heads, (result / total[:, None]).to(queries.dtype), valid)


def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: Batch,
    window: int | None,
    scale: float,
    cap: float | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`k` and `v` are the beginnings of a KV cache's rows, in 16 bits."""
    (rows, groups, _, size), sharing, y = k.shape, q.shape[1] // k.shape[1], q.new_empty(q.shape)
    padded_sharing, padded = (max(16, triton.next_power_of_2(count)) for count in (sharing, size))
    attention_kernel[rows, groups](
        *(q.contiguous(), k, v, batch.positions, y, k.stride(1), sinks, window or 2**30, float(scale), cap),
        *(sharing, size, padded_sharing, padded, max(16, min(64, _KEY_TILE // padded))),
        num_warps=4,
        num_stages=3,
        enable_fp_fusion=True,
    )
    return y


@triton.jit
def gated_activation_kernel(
    x: tl.tensor, y: tl.tensor, width: tl.tensor, KIND: tl.constexpr, INTERLEAVED: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    first, column = tl.program_id(0).to(tl.int64) * width, tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    gates = x + 2 * first + column * (2 if INTERLEAVED else 1)
    gate = tl.load(gates, column < width, 0.0).to(tl.float32)
    up = tl.load(gates + (1 if INTERLEAVED else width), column < width, 0.0)
    if KIND == "clamped_swiglu":
        gate, up = tl.minimum(gate, _LIMIT), (tl.clamp(up.to(tl.float32), -_LIMIT, _LIMIT) + 1).to(up.dtype)
        share = tl.sigmoid(gate * _SLOPE)
    elif KIND == "silu":
        share = tl.sigmoid(gate)
    elif KIND == "gelu":
        share = 0.5 + 0.5 * tl.erf(gate * 0.5**0.5)
    else:
        tl.static_assert(KIND == "gelu_tanh")
        share = tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))  # The factor is √(8 / π).
    # Rounded twice, as in the reference.
    product = (gate * share).to(up.dtype).to(tl.float32) * up.to(tl.float32)
    tl.store(y + first + column, product.to(up.dtype), column < width)


def gated_activation(x: Tensor, kind: str, interleaved: bool = False) -> Tensor:
    y = x.new_empty(len(x), x.shape[1] // 2)
    grid = len(y), triton.cdiv(y.shape[1], _COLUMNS)
    gated_activation_kernel[grid](x.contiguous(), y, y.shape[1], kind, interleaved, _COLUMNS, enable_fp_fusion=False)
    return y


@triton.jit
def _unit(x: tl.tensor, place: tl.tensor, E: tl.constexpr, EPSILON: tl.constexpr) -> tl.tensor:
    values = tl.load(x + place, place < E, 0.0).to(tl.float32)
    return (values * tl.rsqrt(tl.sum(values * values) + EPSILON))[:, None]


@triton.jit
def delta_step_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, log_decay: tl.tensor, beta: tl.tensor, states: tl.tensor, y: tl.tensor,
    q_row: tl.tensor, q_head: tl.tensor, k_row: tl.tensor, k_head: tl.tensor, v_row: tl.tensor, v_head: tl.tensor,
    SHARING: tl.constexpr, E: tl.constexpr, F: tl.constexpr, EPSILON: tl.constexpr, PADDED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes some columns of one head's state, which it reads and writes once."""
    row, head = tl.program_id(0), tl.program_id(1)
    own, place = (row * tl.num_programs(1) + head).to(tl.int64), tl.arange(0, PADDED)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    query = _unit(q + row * q_row + head // SHARING * q_head, place, E, EPSILON)
    key = _unit(k + row * k_row + head // SHARING * k_head, place, E, EPSILON)
    value = tl.load(v + row * v_row + head * v_head + column, column < F, 0.0).to(tl.float32)
    tile, inside = (
        states + (own * E + place[:, None]) * F + column[None, :],
        (place[:, None] < E) & (column[None, :] < F),
    )
    state = tl.load(tile, inside, 0.0) * tl.exp(tl.load(log_decay + own).to(tl.float32))
    state += key * (tl.load(beta + own).to(tl.float32) * (value - tl.sum(key * state, 0)))[None, :]
    tl.store(tile, state, inside)
    tl.store(y + own * F + column, (tl.sum(query * state, 0) * E**-0.5).to(y.dtype.element_ty), column < F)


def gated_delta_step(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor, epsilon: float
) -> Tensor:
    """`q`, `k` and `v` may be views, as in `rotate_and_cache`. `states` is contiguous."""
    (rows, heads, size, width), y = states.shape, v.new_empty(v.shape)
    delta_step_kernel[rows, heads, triton.cdiv(width, _STATE_COLUMNS)](
        *(q, k, v, log_decay.contiguous(), beta.contiguous(), states, y),
        *(stride for part in (q, k, v) for stride in part.stride()[:2]),
        *(heads // k.shape[1], size, width, epsilon, triton.next_power_of_2(size), _STATE_COLUMNS),
        enable_fp_fusion=True,
    )
    return y
