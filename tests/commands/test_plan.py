import json
import re
from dataclasses import asdict
from typing import get_args

import pytest

import litlora
from benchmarks.model_shapes import write_config
from litlora.checkpoint.folder import Checkpoint
from litlora.cli import main
from litlora.options.run import WrapPolicy

TWO_CARDS = ["--accelerator", "cuda", "--memory_limit", "24", "--devices", "2", "--train.max_seq_length", "4096"]


@pytest.fixture(scope="module")
def llama_70b(tmp_path_factory):
    return str(write_config("meta-llama/Llama-2-70b-hf", tmp_path_factory.mktemp("70b")))


def test_a_config_is_enough_to_plan_for_absent_gpus(llama_70b, capsys):
    assert main(["plan", llama_70b, *TWO_CARDS, "--quantize", "nf4", "--wrap_policy", "block", "--json", "true"]) == 0
    printed = capsys.readouterr()
    plan = json.loads(printed.out)
    assert "examples of 4,096 tokens" in printed.err
    assert plan["wrap_policy"] == "block" and not plan["streamed_blocks"] and 20 < plan["predicted_peak_gib"] < 24
    assert sum(plan["memory"].values()) == pytest.approx(plan["predicted_peak_gib"])
    # 8 micro-batches on each of 2 ranks, which all-gather the other's half of 33 GiB twice for each.
    again = 1 - plan["unsharded_blocks"] / 80
    assert plan["exchanged_gib_per_update"] == pytest.approx(8 * 34 * again, rel=0.1)
    assert (plan["steps"], plan["tokens"]) == (1, 16 * 4096) and 60 < plan["estimated_seconds"] < 600


def test_the_tables_compare_the_policies(tmp_path, capsys):
    folder = write_config("mistralai/Mistral-7B-Instruct-v0.3", tmp_path)
    litlora.plan(
        folder, accelerator="cuda", memory_limit=10, devices=4, grad_checkpoint=False, train={"max_seq_length": 256}
    )
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 100
    rows = [line.split() for line in lines]
    assert ["Frozen", "weights"] in [row[:2] for row in rows]
    policies = {row[0]: " ".join(row) for row in rows if row and row[0] in get_args(WrapPolicy)}
    assert policies.keys() == set(get_args(WrapPolicy)) and "does not fit" in policies.pop("none")
    assert all(re.search(r" 3\.\d\d .* [\d.]+ s$", row) for row in policies.values()), policies
    assert lines[-1].startswith("Times are estimates")


def test_what_does_not_fit_is_bad_input_with_a_way_out(tmp_path, capsys):
    folder = str(write_config("meta-llama/Llama-3.2-1B-Instruct", tmp_path))
    assert main(["plan", folder, "--accelerator=cuda", "--memory_limit=4", "--grad_checkpoint=false"]) == 2
    assert re.search("does not fit in memory.* would fit with --grad_checkpoint auto", capsys.readouterr().err)


def test_absent_gpus_are_refused_what_no_gpu_can_do(llama_70b, capsys):
    assert main(["plan", llama_70b, *TWO_CARDS, "--matmul", "fp8", "--precision", "32-true"]) == 2
    assert "needs a 16-bit precision" in capsys.readouterr().err


def test_a_run_follows_its_plan(small_run, tmp_path):
    options = small_run | {"optimize": "memory", "out_dir": tmp_path}
    planned, followed = asdict(litlora.plan(**options)), asdict(litlora.finetune_lora(**options).plan)
    for name in ("micro_batch_tokens", "grad_checkpoint", "wrap_policy", "precision"):
        assert planned[name] == followed[name]
    assert planned["predicted_peak_gib"] == pytest.approx(followed["predicted_peak_gib"], rel=0.1)


def test_a_run_that_cannot_fit_fetches_and_writes_nothing(small_run, tmp_path, monkeypatch):
    monkeypatch.setattr(Checkpoint, "with_weights", lambda *_: pytest.fail("The weights were asked for."))
    with pytest.raises(litlora.OptionError, match=r"has 0.01 GiB \(memory_limit\)"):
        litlora.finetune_lora(**small_run, memory_limit=0.01, out_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()
