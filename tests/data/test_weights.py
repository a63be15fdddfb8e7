import json
from collections import Counter

import numpy as np
import pytest

from litlora.data.batches import Packing, count_steps, count_tokens, global_batches
from litlora.data.examples import Examples
from litlora.data.inspect import describe
from litlora.errors import OptionError
from litlora.options.data import DataOptions
from litlora.options.run import TrainOptions
from tests.data.stand_ins import chat, prepared


@pytest.fixture
def files(tmp_path):
    (tmp_path / "b").mkdir()
    for name, numbers in {"a.jsonl": range(10), "b/1.jsonl": range(10, 20), "b/2.jsonl": range(20, 30)}.items():
        (tmp_path / name).write_text("\n".join(json.dumps(chat(f"Question {n}", f"Answer {n}")) for n in numbers))
    return [tmp_path / "a.jsonl", tmp_path / "b"]


def taken(examples, epochs):
    batches = global_batches(examples, TrainOptions(global_batch_size=7, epochs=epochs), 3)
    return [example for batch in batches for example in batch.examples]


def test_weights_repeat_rows_and_fractions_take_turns(files, tokenizer, tmp_path):
    data = prepared(tokenizer, files, weights=[3.0, 0.5])
    data.train.save(tmp_path / "saved")
    order = taken(Examples.open(tmp_path / "saved"), 2)
    assert Counter(order) == dict.fromkeys(range(10), 6) | dict.fromkeys(range(10, 30), 1)
    assert [(file["rows"], file["rows_per_epoch"]) for file in describe(data)["weights"]] == [(10, 30), (20, 10)]
    assert count_tokens(data.train, TrainOptions(epochs=2)) == data.train.lengths[order].sum()


def test_without_weights_or_with_ones_an_epoch_is_the_seeds_permutation(files, tokenizer):
    wanted = [row for epoch in (1, 2) for row in np.random.default_rng([3, epoch]).permutation(30)]
    for weights in (None, [1.0, 1.0]):
        assert taken(prepared(tokenizer, files, weights=weights).train, 2) == wanted


def test_held_out_rows_are_neither_repeated_nor_trained_on(files, tokenizer):
    plain, data = (prepared(tokenizer, files, val_split_fraction=0.3, weights=w) for w in (None, [4.0, 1.0]))
    held = data.traced_val.row_numbers.tolist()
    assert held == plain.traced_val.row_numbers.tolist() and data.val.epoch_rows == 9
    wanted = {row: 4 if row <= 10 else 1 for row in range(1, 31) if row not in held}
    assert Counter(data.traced_train.row_numbers[taken(data.train, 1)].tolist()) == wanted


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_row_that_comes_twice_in_a_step_counts_twice(ranks, files, tokenizer):
    examples, packing, chosen = prepared(tokenizer, files).train, Packing(500), [4, 4, 9, 4]
    by_rank = packing.assign_to_ranks(examples, chosen, ranks)
    targets = [
        t for own in by_rank for entries in own for t in packing.pack(examples, entries).targets.tolist() if t >= 0
    ]
    spans = map(examples.span, chosen)
    assert Counter(targets) == Counter(t for span in spans for t in examples.tokens[span][examples.trained[span]])


@pytest.mark.parametrize(("epochs", "steps"), [(0.5, 25), (2.5, 125), (1.1, 55), (0.001, 1), (2, 100)])
def test_parts_of_an_epoch(epochs, steps):
    assert count_steps(Examples.blank(350, 2), TrainOptions(global_batch_size=7, epochs=epochs)) == steps


@pytest.mark.parametrize("weights", [[1.0], [1.0, 0.0], [1.0, float("nan")], [1.0, 1e9]])
def test_bad_weights_are_refused(weights):
    with pytest.raises(OptionError, match="weights"):
        DataOptions(path=["a", "b"], weights=weights)
