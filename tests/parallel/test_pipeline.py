"""`wrap_policy: pipeline` gives one rank's result, and each rank holds only its stage."""

import math
import shutil

import pytest
import torch
from safetensors.torch import load_file

from litlora.files import read_json
from litlora.parallel import shards
from litlora.planner.hardware import GIB
from litlora.runs.folder import SAMPLES_FILE, step_folder
from litlora.runs.state import stored_tensors
from litlora.train.start import run
from tests import tiny
from tests.runs import assert_same_training, run_together

pytestmark = pytest.mark.slow
PIPELINE = {"wrap_policy": "pipeline"}
EXECUTIONS = [{"train.micro_batch_size": 1}, {"grad_checkpoint": True}, {"grad_checkpoint": False}]


@pytest.fixture(scope="module")
def setups(small_run, tied_llama, tmp_path_factory):
    """Steps of 7, 7 and 1 rows. Five blocks make uneven stages, and four ranks are two pipelines of `short`."""
    tied, untied, short = (
        tiny.write_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=layers, tie_word_embeddings=tie)
        for layers, tie in ((5, True), (5, False), (2, True))
    )
    base = small_run | {"train.max_norm": 0.3, "optimizer.weight_decay": 0.1, "train.save_interval": 2}
    full = {name: value for name, value in base.items() if name != "lora_r"} | {"method": "full", "optimizer.eps": 1e-4}
    no_rate = {name: value for name, value in base.items() if name != "optimizer.lr"}  # So the spectral optimizer
    tokens = {"new_tokens": ["river", "stone", "north", "sun", "Say it", "again"]}
    return {
        "dropout": base | {"checkpoint_dir": tied, "lora_head": True, "lora_dropout": 0.3, "eval.samples": 2},
        "last block": base | {"checkpoint_dir": untied, "lora_layers": 1, "lora_head": True, "lora_dora": True},
        "tied tokens": base | tokens | {"checkpoint_dir": tied, "quantize": "nf4", "lora_layers": 1},
        "full": full | {"checkpoint_dir": tied},
        "short": no_rate | tokens | {"checkpoint_dir": short, "lora_dropout": 0.3, "eval.samples": 2},
        "float16": base | {"checkpoint_dir": untied, "precision": "16-mixed"},
    }


@pytest.fixture(scope="module")
def expected(setups, tmp_path_factory):
    return run_together(setups, 1, tmp_path_factory.mktemp("expected"))


def run_and_count_loaded_bytes(jobs, report):
    """With each result, the bytes that every rank had in memory once it had allocated its model, and those it read."""
    results, counts, allocate, read_rows = {}, {}, shards.allocate, shards._read_rows

    def counting_allocate(model, device):
        allocate(model, device)
        counts.update(held=sum(p.nbytes for p in model.parameters() if not p.is_meta and not p.requires_grad), read=0)

    def counting_read(*arguments):
        rows = read_rows(*arguments)
        counts["read"] += rows.nbytes
        return rows

    shards.allocate, shards._read_rows = counting_allocate, counting_read
    for name, job in jobs.items():
        result, by_rank = run(job, report), [None] * job.devices.ranks
        torch.distributed.all_gather_object(by_rank, counts)
        results[name] = result, by_rank
    return results


def copy_up_to_step_2(result, folder):
    shutil.copytree(result.out_dir, folder, ignore=shutil.ignore_patterns("final", "summary.json"))


def state_of(result):
    return {name: tensor.read() for name, tensor in stored_tensors(step_folder(result.out_dir, 2)).items()}


def assert_same(result, expected, name):
    if name == "float16":
        assert result.train_loss == pytest.approx(expected.train_loss, rel=2e-3)
        return
    if name == "full":
        assert result.train_loss == pytest.approx(expected.train_loss, rel=2e-6)
        weights = [load_file(one.model_dir / "model.safetensors") for one in (result, expected)]
        torch.testing.assert_close(*weights, atol=2e-5, rtol=0)
    else:
        assert_same_training(result, expected)
    torch.testing.assert_close(state_of(result), state_of(expected), atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("ranks", "names"),
    [
        (2, ["dropout", "last block", "tied tokens", "full", "float16"]),
        (3, ["dropout", "last block", "tied tokens", "full"]),
        (4, ["dropout", "last block", "short"]),
    ],
)
def test_a_pipeline_gives_one_ranks_result(ranks, names, setups, expected, tmp_path):
    resumed = names[-2] if ranks == 2 else names[-1]
    copy_up_to_step_2(expected[resumed], tmp_path / "0")
    runs = {(resumed, "resumed"): setups[resumed] | PIPELINE | {"resume": True}}
    runs |= {(name, "new"): setups[name] | PIPELINE | EXECUTIONS[(i + ranks) % 3] for i, name in enumerate(names)}
    outcomes = run_together(runs, ranks, tmp_path, run_and_count_loaded_bytes)
    for (name, _), (result, _) in outcomes.items():
        assert len(result.plan.stages) == (2 if name == "short" else ranks)
        assert_same(result, expected[name], name)

    result = outcomes["dropout", "new"][0]
    assert read_json(result.out_dir / SAMPLES_FILE) == read_json(expected["dropout"].out_dir / SAMPLES_FILE)
    assert max(result.plan.sharding.stages) == math.ceil(5 / ranks)  # Even, since here every block trains

    result, by_rank = outcomes["last block", "new"]  # Untied, so no weight is on two ranks.
    held = [round(rank.weights_gib * GIB) for rank in result.ranks]
    assert [counts["held"] for counts in by_rank] == [counts["read"] for counts in by_rank] == held
    assert sum(held) == expected["last block"].ranks[0].weights_gib * GIB
    assert held == [round(stage.memory.weights_gib * GIB) for stage in result.plan.stages]

    copy_up_to_step_2(outcomes[resumed, "new"][0], tmp_path / "alone" / "0")
    alone = run_together({resumed: setups[resumed] | {"resume": True}}, 1, tmp_path / "alone")[resumed]
    assert_same(alone, expected[resumed], resumed)
