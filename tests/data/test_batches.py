import itertools

import numpy as np
import pytest
import torch

from litlora.batch import NO_TARGET
from litlora.data.batches import Packing, Shape, count_steps, global_batches, shape_of
from litlora.options.run import FinetuneOptions, TrainOptions
from litlora.planner.workload import Workload
from tests import tiny

SHAPES = Shape(24, 12, 0, 2, 24), Shape(48, 40, 30, 3, 16), Shape(96, 80, 70, 5, 64)


def branching_examples(rng):
    """Each begins with some part of an earlier one, perhaps all of it."""
    sequences = [rng.integers(9, size=20)]
    for _ in range(rng.integers(1, 12)):
        stem = sequences[rng.integers(len(sequences))][: rng.integers(2, 40)]
        sequences.append(np.concatenate([stem, rng.integers(9, size=rng.integers(0, 30))]))
    return tiny.as_examples(sequences, [int(rng.integers(1, len(sequence))) for sequence in sequences])


def predictions(batch):
    """Each target, after all the tokens that its prediction can see."""
    keys = torch.arange(len(batch.tokens)) if batch.key_index is None else batch.key_index
    contexts = []
    for (tokens, seen), start in zip(batch.segments, batch.key_bounds.tolist(), strict=False):
        contexts += [keys[start : start + end + 1] for end in range(seen - tokens, seen)]
    assert [int(context[-1]) for context in contexts] == list(range(len(batch.tokens)))
    for token, target in zip(batch.picked.tolist(), batch.targets.tolist(), strict=True):
        if target != NO_TARGET:
            assert batch.positions[contexts[token]].tolist() == list(range(len(contexts[token])))
            yield (*batch.tokens[contexts[token]].tolist(), target)


@pytest.mark.parametrize("seed", range(40))
def test_every_trained_token_is_predicted_once_from_its_own_example(seed):
    rng = np.random.default_rng(seed)
    examples, ranks = branching_examples(rng), int(rng.integers(1, 5))
    packing = Packing(int(rng.integers(5, 150)), [None, 1, 3][seed % 3], seed % 5 > 0, SHAPES[: seed % 4])
    by_rank = packing.assign_to_ranks(examples, range(examples.row_count), ranks)
    assert len(by_rank) == ranks and len({len(own_examples) for own_examples in by_rank}) == 1

    found = []
    for entries in itertools.chain(*by_rank):
        assert len(entries) <= (packing.max_examples or len(entries))
        assert len(entries) <= 1 or sum(entry.cost for entry in entries) <= packing.max_tokens
        found += predictions(batch := packing.pack(examples, entries))
        assert batch.fixed_shape or len(entries) <= 1 or not packing.shapes
        assert max(keys for _, keys in batch.segments) <= batch.longest and len(batch.segments) < len(batch.key_bounds)
    spans = map(examples.span, range(examples.row_count))
    expected = [(*examples.tokens[s][: i + 1].tolist(),) for s in spans for i in np.flatnonzero(examples.trained[s])]
    assert sorted(found) == sorted(expected)


def test_a_shared_beginning_is_computed_once():
    examples = tiny.random_examples([60, 70, 80], shared=50)
    assert len(tiny.one_batch(examples)[0].tokens) == 50 + 9 + 19 + 29
    assert len(tiny.one_batch(examples, share_prefixes=False)[0].tokens) == 59 + 69 + 79


def test_ranks_get_about_the_same_number_of_tokens():
    examples = tiny.random_examples([90, 10, 12, 50, 45, 30, 28, 11], shared=0)
    loads = [
        sum(entry.cost for entry in entries) for (entries,) in Packing(1000).assign_to_ranks(examples, range(8), 3)
    ]
    assert max(loads) - min(loads) <= 10


@pytest.mark.parametrize("shared", [0, 30])
def test_a_run_is_padded_to_few_shapes_at_little_cost(shared):
    """The shapes are chosen from the first 200 steps, and must also serve those that follow."""
    lengths = shared + np.random.default_rng(0).lognormal(np.log(135), 0.7, 16 * 400).clip(16, 1024).astype(int)
    examples, options = tiny.random_examples(lengths, shared=shared), FinetuneOptions("model", train=TrainOptions(16))
    packing = Workload(options, examples, None, share_prefixes=True).padded_packing(Packing(3500), 1, 0.3, 1000)
    cuts = [
        packing.assign_to_ranks(examples, global_batch.examples, 1)[0]
        for global_batch in global_batches(examples, options.train, 0)
    ]
    batches = [packing.pack(examples, entries) for entries in itertools.chain(*cuts)]
    assert len({(batch.longest, *map(len, batch.tensors().values())) for batch in batches}) <= 12
    assert all(batch.fixed_shape and (batch.key_index is None) == (shared == 0) for batch in batches)
    assert sum(len(batch.tokens) for batch in batches) < 1.06 * sum(shape_of(e).tokens for e in itertools.chain(*cuts))


def test_each_epoch_has_every_row_once_in_a_new_order():
    examples, train = tiny.random_examples([5] * 10), TrainOptions(global_batch_size=4, max_steps=7)
    run = list(global_batches(examples, train, seed=3))
    assert [(u.step, u.epoch, len(u.examples)) for u in run[2:4] + run[-1:]] == [(3, 1, 2), (4, 2, 4), (7, 3, 4)]
    first, second = (
        [e for global_batch in run if global_batch.epoch == epoch for e in global_batch.examples] for epoch in (1, 2)
    )
    assert sorted(first) == sorted(second) == list(range(10)) and first != second
    assert run == list(global_batches(examples, train, seed=3)) != list(global_batches(examples, train, seed=4))


@pytest.mark.parametrize(("epochs", "max_steps", "steps"), [(None, None, 3), (2, None, 6), (2, 4, 4), (1, 9, 3)])
def test_the_first_limit_ends_the_run(epochs, max_steps, steps):
    assert count_steps(tiny.random_examples([5] * 10), TrainOptions(4, epochs=epochs, max_steps=max_steps)) == steps
