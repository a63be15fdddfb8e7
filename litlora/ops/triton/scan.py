"""The gated delta rule in the kernels of `fla-core`, which scan sequences that lie end to end but know no forks."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_CHUNK = 64


class _Level(NamedTuple):
    """The runs that lie behind equally many forks. One call scans them all."""

    tokens: int
    bounds: Tensor
    chunks: Tensor  # (chunks, 2): the run of each, and its number there
    parents: Tensor  # The row of each run's parent in the level before


def fla_scan(inputs: Sequence[Tensor], runs: Sequence[tuple[int, int | None]] | None, states: Tensor | None) -> Tensor:
    """The arguments are those of `_scan` in `ops/scan.py`."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule  # It takes seconds, and is installed only on Linux.

    scan = functools.partial(chunk_gated_delta_rule, use_qk_l2norm_in_kernel=True)
    if runs is None:  # With bounds, the backward pass can't be captured in a CUDA graph.
        return scan(*(x[None] for x in inputs))[0][0]
    levels, order, places = _levels(tuple(runs), inputs[0].device)
    if order is not None:
        inputs = [x.index_select(0, order) for x in inputs]
    initial = None if states is None else torch.where(levels[0].parents.view(-1, 1, 1, 1) < 0, states[: len(runs)], 0)
    outputs, final = [], None
    pieces = ([x] if order is None else x.split([level.tokens for level in levels]) for x in inputs)
    for level, *own in zip(levels, *pieces, strict=True):
        y, final = scan(
            *(x[None] for x in own),
            initial_state=initial if final is None else final.index_select(0, level.parents),
            output_final_state=states is not None or level is not levels[-1],
            cu_seqlens=level.bounds,
            chunk_indices=level.chunks,
        )
        outputs.append(y[0])
    if states is not None and final is not None:
        states[: len(runs)] = final
    return outputs[0] if places is None else torch.cat(outputs).index_select(0, places)


@functools.lru_cache(maxsize=16)  # Every layer asks for the same, and a pipeline has several micro-batches under way.
@torch.inference_mode(False)
def _levels(
    runs: tuple[tuple[int, int | None], ...], device: torch.device
) -> tuple[list[_Level], Tensor | None, Tensor | None]:
    """With several levels, also the tokens in the levels' order, and each token's place in that."""

    def moved(values: Sequence[object] | Tensor) -> Tensor:  # Left to fla, each copy would wait for the GPU.
        return torch.as_tensor(values).pin_memory().to(device, non_blocking=True)

    members: list[list[int]] = []
    depths: list[int] = []
    rows = {}
    for index, (_, parent) in enumerate(runs):
        depths.append(depth := 0 if parent is None or parent < 0 else depths[parent] + 1)
        members += [[]] * (depth == len(members))
        rows[index] = len(members[depth])
        members[depth].append(index)
    levels = []
    for level in members:
        lengths, parents = zip(*(runs[index] for index in level), strict=True)
        chunks = [(row, chunk) for row, tokens in enumerate(lengths) for chunk in range(-(-tokens // _CHUNK))]
        parent_rows = [rows.get(parent, parent or 0) for parent in parents]  # A cache's stay negative.
        bounds = [0, *itertools.accumulate(lengths)]
        levels.append(_Level(sum(lengths), moved(bounds), moved(chunks), moved(parent_rows)))
    if len(levels) == 1:
        return levels, None, None
    order = torch.tensor(depths).repeat_interleave(torch.tensor([tokens for tokens, _ in runs])).argsort(stable=True)
    return levels, moved(order), moved(order.argsort())
