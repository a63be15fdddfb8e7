import itertools

import numpy as np
import pytest

from litlora.planner.stages import Cut, PipelinePacking, balanced, even_stages
from tests import tiny


def sizes(own):
    return [sum(entry.cost for entry in entries) for entries in own]


@pytest.mark.parametrize("seed", range(20))
def test_a_cut_holds_each_example_once_and_its_sizes_rise_and_fall(seed):
    rng = np.random.default_rng(seed)
    rows, replicas, number, taper = (int(rng.integers(1, most)) for most in (40, 4, 9, 4))
    examples = tiny.random_examples(rng.integers(3, 90, rows), shared=0)
    chosen = [*range(rows), 0]  # A weighted row may come twice.
    packing = PipelinePacking(int(rng.integers(40, 400)), [None, 2][seed % 2], cut=Cut(number, taper))
    by_replica = packing.assign_to_ranks(examples, chosen, replicas)
    batches = list(itertools.chain(*by_replica))
    assert sorted(entry.example for entries in batches for entry in entries) == sorted(chosen)
    assert len(by_replica) == replicas and len(set(map(len, by_replica))) == 1
    assert all(len(one) <= (packing.max_examples or 99) for one in batches)
    assert all(len(one) == 1 or size <= packing.max_tokens for one, size in zip(batches, sizes(batches), strict=True))
    for own in map(sizes, by_replica):
        top = own.index(max(own))
        assert own[:top] == sorted(own[:top]) and own[top:] == sorted(own[top:], reverse=True)


@pytest.mark.parametrize(("cut", "rows"), [(Cut(4), [3, 3, 3, 3]), (Cut(4, 2), [2, 4, 4, 2]), (Cut(99), [1] * 12)])
def test_a_cut_has_the_sizes_asked_for(cut, rows):
    (own,) = PipelinePacking(999, cut=cut).assign_to_ranks(tiny.random_examples([20] * 12, shared=0), range(12), 1)
    assert list(map(len, own)) == rows


@pytest.mark.parametrize(("head", "stages"), [(0, (4, 4, 4)), (3, (5, 5, 2)), (99, (6, 5, 1))])
def test_the_head_takes_the_place_of_blocks_but_never_of_the_last(head, stages):
    found = balanced(even_stages(12, 3), lambda stages, stage: stages[stage] + head * (stage == 2))
    assert sorted(found[:2], reverse=True) == list(stages[:2]) and found[2] == stages[2]
