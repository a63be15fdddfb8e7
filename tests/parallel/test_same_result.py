"""Ranks, wrap policy, micro-batching and activation checkpointing change the cost of a run, never its result."""

import itertools

import pytest

from tests.runs import assert_same_training, run_together

POLICIES = ("block", "frozen_linear", "ignored_states", "none")
# Each policy meets each of these, and each setup each of them, without running the whole product.
EXECUTIONS = [
    {"train.micro_batch_size": 1, "grad_checkpoint": False},
    {"train.micro_batch_size": 2, "grad_checkpoint": True},
    {"grad_checkpoint": True},
    {"grad_checkpoint": False},
]


@pytest.fixture(scope="module")
def setups(small_run, untied_qwen):
    """Two epochs of 15 rows, in steps of 7, 7 and 1. With LoRA rank 2, some shards of a third rank are empty."""
    base = small_run | {"train.epochs": 2, "train.max_norm": 0.3, "optimizer.weight_decay": 0.1, "eval.interval": 2}
    untied = base | {"checkpoint_dir": untied_qwen, "lora_head": True}
    return {
        "tied": base | {"eval.max_new_tokens": 3},
        "tied with head and dropout": base | {"lora_head": True, "lora_dropout": 0.3},
        "untied, last two blocks": untied | {"lora_layers": 2, "lora_key": False},
        "untied with dropout": untied | {"lora_dropout": 0.3, "lora_mlp": False},
    }


@pytest.fixture(scope="module")
def expected(setups, tmp_path_factory):
    return run_together(setups, 1, tmp_path_factory.mktemp("expected"))


@pytest.mark.slow
def test_the_setups_train_and_dropout_has_an_effect(expected, setups, tmp_path):
    for result in expected.values():
        assert result.steps == 6 and result.val_loss < result.validations[0].loss - 0.05
    name = "tied with head and dropout"
    without = run_together({name: setups[name] | {"lora_dropout": 0.0}}, 1, tmp_path)[name]
    assert without.train_loss[1:] != pytest.approx(expected[name].train_loss[1:], rel=1e-4)


@pytest.mark.slow
def test_one_rank(expected, setups, tmp_path):
    runs = {(name, i): setups[name] | EXECUTIONS[i] for name, i in itertools.product(setups, range(3))}
    for (name, _), result in run_together(runs, 1, tmp_path).items():
        assert_same_training(result, expected[name])


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_several_ranks(ranks, expected, setups, tmp_path):
    """Each setup meets each policy, on one of the two counts of ranks."""
    runs = {
        (name, policy): setups[name] | {"wrap_policy": policy} | EXECUTIONS[(i + j) % len(EXECUTIONS)]
        for (i, name), (j, policy) in itertools.product(enumerate(setups), enumerate(POLICIES))
        if (i // 2 + j + ranks) % 2
    }
    for (name, policy), result in run_together(runs, ranks, tmp_path).items():
        assert result.plan.wrap_policy == policy
        assert_same_training(result, expected[name])
        total = expected[name].ranks[0].weights_gib
        share = 1 if policy == "none" else 1 / ranks
        assert [rank.weights_gib for rank in result.ranks] == pytest.approx([total * share] * ranks, rel=0.1)


@pytest.mark.slow
def test_compiled_and_sharded(expected, setups, tmp_path):
    name = "untied, last two blocks"
    runs = {
        policy: setups[name] | {"wrap_policy": policy, "compile": True, "grad_checkpoint": policy != "ignored_states"}
        for policy in (*POLICIES[:3], "pipeline")
    }
    for result in run_together(runs, 2, tmp_path).values():
        assert result.plan.compile
        assert_same_training(result, expected[name])


@pytest.mark.slow
@pytest.mark.parametrize("matmul", ["int8", "fp8"])
def test_8_bit_matmuls_under_every_policy(matmul, expected, setups, tmp_path):
    """One example per micro-batch, since a shared prefix's summed gradient rounds differently from its parts."""
    name = "untied, last two blocks"
    options = setups[name] | {"matmul": matmul, "train.micro_batch_size": 1}
    alone = run_together({name: options}, 1, tmp_path / "alone")[name]
    assert alone.train_loss == pytest.approx(expected[name].train_loss, rel=0.02)
    assert alone.train_loss != pytest.approx(expected[name].train_loss, rel=1e-5)
    runs = {
        policy: options | {"wrap_policy": policy, "grad_checkpoint": policy == "block"}
        for policy in ((*POLICIES, "pipeline") if matmul == "int8" else ("block", "pipeline"))  # Both are stored alike.
    }
    for result in run_together(runs, 2, tmp_path).values():
        assert result.train_loss[0] == pytest.approx(alone.train_loss[0], rel=2e-6)
        assert result.train_loss == pytest.approx(alone.train_loss, rel=2e-3 if matmul == "int8" else 1e-2)


@pytest.mark.slow
def test_float16_with_sharded_and_with_replicated_adapters(small_run, tmp_path):
    options = small_run | {"precision": "16-mixed", "train.epochs": 2}
    alone = run_together({"none": options}, 1, tmp_path / "alone")["none"]
    runs = {policy: options | {"wrap_policy": policy} for policy in ("block", "frozen_linear")}
    for result in run_together(runs, 2, tmp_path).values():
        assert result.train_loss == pytest.approx(alone.train_loss, rel=2e-3)
