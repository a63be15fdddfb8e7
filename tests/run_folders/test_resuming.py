import csv
import json
import math
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import litlora
from litlora.cli import main
from litlora.runs.folder import saved_steps
from tests import tiny
from tests.runs import adapter_of, job_of

ONE_STEP = {"train.max_time": 1e-9}


@pytest.fixture(scope="module")
def options(small_run):
    return small_run | {"train.max_steps": 5, "lora_dropout": 0.2, "resume": True}


@pytest.fixture(scope="module")
def uninterrupted(options, tmp_path_factory):
    return litlora.finetune_lora(**options, out_dir=tmp_path_factory.mktemp("uninterrupted"))


@pytest.fixture(scope="module")
def stopped_once(options, tmp_path_factory):
    return litlora.finetune_lora(**options | ONE_STEP, out_dir=tmp_path_factory.mktemp("stopped")).out_dir


@pytest.fixture
def stopped(stopped_once, tmp_path):
    return shutil.copytree(stopped_once, tmp_path / "run")


def assert_identical(result, expected):
    assert (result.train_loss, result.validations) == (expected.train_loss, expected.validations)
    torch.testing.assert_close(adapter_of(result), adapter_of(expected), atol=0, rtol=0)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_max_time_says_how_to_continue_and_each_resume_gets_that_time(options, uninterrupted, tmp_path, capsys):
    results = [litlora.finetune_lora(**options | ONE_STEP, out_dir=tmp_path) for _ in range(5)]
    assert [result.steps for result in results] == [1, 2, 3, 4, 5]
    assert [result.ending for result in results] == 4 * ["max_time"] + ["complete"]
    assert capsys.readouterr().out.count("To continue, run it again with --resume true") == 4
    assert_identical(results[-1], uninterrupted)
    (metrics,) = tmp_path.glob("logs/csv/*/metrics.csv")
    rows = [row for row in csv.DictReader(metrics.read_text().splitlines()) if row["loss"]]
    assert [float(row["loss"]) for row in rows] == uninterrupted.train_loss
    assert all(float(row["learning_rate"]) and float(row["tokens_per_second"]) for row in rows)
    assert litlora.load(tmp_path / "step-000004", accelerator="cpu").model.adapted_layers()


@pytest.mark.slow
def test_the_loss_scale_and_skipped_steps_carry_over(options, tmp_path, monkeypatch):
    monkeypatch.setattr("litlora.train.optimizer._FIRST_LOSS_SCALE", 2.0**16)
    options = options | {"precision": "16-true", "train.max_steps": 9}
    expected = litlora.finetune_lora(**options, out_dir=tmp_path / "uninterrupted")
    litlora.finetune_lora(**options | ONE_STEP, out_dir=tmp_path / "run")
    result = litlora.finetune_lora(**options, out_dir=tmp_path / "run")
    assert 1 <= result.skipped_steps == expected.skipped_steps < 9
    assert_identical(result, expected)


@pytest.mark.slow
def test_moved_inputs_and_other_costs_are_no_difference(options, uninterrupted, stopped, tmp_path):
    moved = {
        "checkpoint_dir": shutil.copytree(options["checkpoint_dir"], tmp_path / "model"),
        "data.path": shutil.copy(options["data.path"], tmp_path / "renamed.jsonl"),
        "train.max_seq_length": 250,  # Cuts nothing.
    }
    costs = {"grad_checkpoint": True, "train.micro_batch_size": 2, "train.save_interval": 2, "eval.interval": 4}
    result = litlora.finetune_lora(**options | moved | costs, out_dir=stopped)
    assert result.train_loss == pytest.approx(uninterrupted.train_loss, rel=2e-6)


@pytest.mark.slow
def test_an_unset_precision_stays_what_the_first_machine_chose(options, uninterrupted, tmp_path, monkeypatch):
    options = options | {"precision": None, "out_dir": tmp_path}
    monkeypatch.setattr("litlora.train.setup.native_precision", lambda device: "32-true")
    litlora.finetune_lora(**options | ONE_STEP)
    monkeypatch.setattr("litlora.train.setup.native_precision", lambda device: "bf16-true")
    assert_identical(litlora.finetune_lora(**options), uninterrupted)


def other_weights(options, folder):
    path = shutil.copytree(options["checkpoint_dir"], folder) / "model.safetensors"
    tensors = load_file(path)
    tensors["model.layers.1.mlp.up_proj.weight"][3, 5] += 0.01
    save_file(tensors, path)
    return {"checkpoint_dir": folder}


def other_config(options, folder):
    tiny.edit_json(shutil.copytree(options["checkpoint_dir"], folder) / "config.json", rms_norm_eps=0.1)
    return {"checkpoint_dir": folder}


def other_rows(options, folder):
    path = folder.with_suffix(".jsonl")
    path.write_text(options["data.path"].read_text().replace("river", "rivet", 1))
    return {"data.path": path}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer.lr": 0.02, "seed": 3}, r"optimizer.lr was 0.01 and is 0.02; seed was 1337 and is 3\."),
        ({"train.max_steps": 6}, "train.max_steps was 5 and is 6"),
        ({"data.seed": 6}, "data.seed was unset and is 6"),
        ({"precision": "bf16-true"}, 'precision was "32-true" and is "bf16-true"'),
        ({"data.mask_prompt": False}, "the training data was 15 rows .* data.mask_prompt was true and is false"),
        (other_rows, "the training data was 15 rows .* and is 15 rows"),
        (other_weights, "the weights are not those that .*tied_llama"),
        (other_config, "the model's rms_norm_eps was 1e-06 and is 0.1"),
    ],
)
def test_it_refuses_a_changed_run_and_names_the_difference(change, message, options, stopped, tmp_path):
    before = contents(stopped)
    changes = change(options, tmp_path / "changed") if callable(change) else change
    with pytest.raises(litlora.OptionError, match=message):
        litlora.finetune_lora(**options | changes, out_dir=stopped)
    assert contents(stopped) == before and not (stopped / "run-2").exists()


def test_an_option_that_a_checkpoint_predates_had_its_default(options, stopped):
    path = stopped / "step-000001/resume/state.json"
    record = json.loads(path.read_text())
    del record["identity"]["options"]["optimizer.weight_decay"]
    path.write_text(json.dumps(record))
    with pytest.raises(litlora.OptionError, match=r"weight_decay was 0\.0 and is 0\.1"):
        litlora.finetune_lora(**options | {"optimizer.weight_decay": 0.1}, out_dir=stopped)
    assert litlora.finetune_lora(**options, out_dir=stopped).steps == 5


def test_a_finished_run_is_left_as_it_is(options, uninterrupted, capsys):
    before = contents(uninterrupted.out_dir)
    assert litlora.finetune_lora(**options, out_dir=uninterrupted.out_dir) == uninterrupted
    assert "is finished, so nothing is left to train" in capsys.readouterr().out
    with pytest.raises(litlora.OptionError, match=r"train\.max_steps was 5 and is 9"):
        litlora.finetune_lora(**options | {"train.max_steps": 9}, out_dir=uninterrupted.out_dir)
    assert contents(uninterrupted.out_dir) == before


@pytest.mark.slow
def test_more_epochs_are_refused_with_a_way_forward_that_works(options, uninterrupted, tmp_path):
    out_dir = shutil.copytree(uninterrupted.out_dir, tmp_path / "run")
    longer = options | {"train.epochs": 2, "train.max_steps": None, "out_dir": out_dir}
    with pytest.raises(litlora.OptionError, match=r"epochs was unset and is 2.*length is fixed") as refusal:
        litlora.finetune_lora(**longer)
    (adapter,) = re.findall(r"To train for longer.* --initial_adapter (\S+)\. ", str(refusal.value))
    result = litlora.finetune_lora(**longer | {"resume": False, "initial_adapter": adapter})
    assert result.validations[0].loss == pytest.approx(uninterrupted.val_loss, rel=1e-6)


@pytest.mark.parametrize(("change", "offered"), [({"optimizer.lr": 0.5}, True), ({"lora_r": 5}, False)])
def test_a_refusal_offers_the_saved_adapter_only_if_it_would_fit(change, offered, options, stopped):
    with pytest.raises(litlora.OptionError, match="To finish that run, undo the change") as refusal:
        litlora.finetune_lora(**options | change, out_dir=stopped)
    assert ("--initial_adapter" in str(refusal.value)) == offered


@pytest.mark.slow
def test_among_several_runs_it_continues_the_latest_that_is_this_run(options, stopped):
    def run(out_dir=stopped, **changes):
        result = litlora.finetune_lora(**options | ONE_STEP | changes, out_dir=out_dir)
        return result.out_dir.name, result.steps

    assert run(resume=False) == ("run-2", 1)
    assert run(resume=False, seed=1) == ("run-3", 1)
    assert run(stopped / "run-2024") == ("run-2024", 1)  # Named by the user, so not one of them.
    assert [run(), run(seed=1), saved_steps(stopped)] == [("run-2", 2), ("run-3", 2), [1]]


@pytest.mark.slow
def test_a_run_that_is_still_running_is_neither_resumed_nor_overwritten(options, stopped):
    with job_of(options, stopped):
        with pytest.raises(litlora.OptionError, match="is still running"):
            litlora.finetune_lora(**options, out_dir=stopped)
        assert litlora.finetune_lora(**options | {"resume": False}, out_dir=stopped).out_dir.name == "run-2"


def test_a_folder_of_adapters_alone_gets_an_explanation(options, stopped):
    for name in ("step-000001/resume", "final"):
        shutil.rmtree(stopped / name)
    (stopped / "logs/run.json").unlink()
    with pytest.raises(litlora.OptionError, match=r"optimizer's state\. To train further.*adapter \S+step-000001"):
        litlora.finetune_lora(**options, out_dir=stopped)


def test_a_newer_format_is_refused(options, stopped):
    tiny.edit_json(stopped / "step-000001/resume/state.json", format=99)
    with pytest.raises(litlora.CheckpointError, match=r"format 99.*Upgrade litlora"):
        litlora.finetune_lora(**options, out_dir=stopped)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tensors-00001.safetensors", "history.jsonl", "state.json"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(name, options, uninterrupted, stopped, capsys):
    litlora.finetune_lora(**options | ONE_STEP, out_dir=stopped)
    path = stopped / "step-000002/resume" / name
    path.write_bytes(path.read_bytes()[:-9])
    assert_identical(litlora.finetune_lora(**options | {"train.save_interval": 2}, out_dir=stopped), uninterrupted)
    assert "The checkpoint of step 2 is damaged" in capsys.readouterr().out


@pytest.mark.slow
def test_a_large_state_is_written_in_parts_and_holds_no_pickle(options, uninterrupted, tmp_path, monkeypatch):
    monkeypatch.setattr("litlora.train.checkpointer._FILE_BYTES", 4000)
    litlora.finetune_lora(**options | ONE_STEP, out_dir=tmp_path)
    suffixes = [path.suffix for path in (tmp_path / "step-000001/resume").iterdir()]
    assert set(suffixes) == {".json", ".jsonl", ".safetensors"} and suffixes.count(".safetensors") > 5
    assert_identical(litlora.finetune_lora(**options, out_dir=tmp_path), uninterrupted)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "folders", "states"),
    [
        ({"train.save_interval": 1}, range(1, 8), [2, 5, 6, 7]),
        ({"train.save_interval": 1, "train.keep_checkpoints": 1}, [2, 7], [2, 7]),
        ({}, [2, 5, 6, 7], [2, 5, 6, 7]),
    ],
)
def test_old_checkpoints_go_and_the_best_stays(settings, folders, states, options, tmp_path, monkeypatch):
    losses = iter([0.5, 3, 1, 2, math.nan, 2, 2, 2, 2])
    monkeypatch.setattr(
        "litlora.train.trainer.Trainer.evaluate", lambda _, __, batch: [next(losses) * batch.trained_tokens]
    )
    monkeypatch.setattr("litlora.train.checkpointer._SAVE_SECONDS", 0)
    monkeypatch.setattr("litlora.train.checkpointer._MAX_STALL_FRACTION", math.inf)
    litlora.finetune_lora(**options | settings | {"train.max_steps": 8}, out_dir=tmp_path)
    assert sorted(int(path.parent.name[5:]) for path in tmp_path.glob("step-*/adapter_config.json")) == list(folders)
    assert saved_steps(tmp_path) == states


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "settings"),
    [
        ("finetune_full", {}),
        ("finetune_lora", {"lora_dora": True, "new_tokens": ["river"], "quantize": "int8"}),
    ],
)
def test_whatever_is_trained_is_resumed(command, settings, options, tmp_path):
    finetune = getattr(litlora, command)
    options = {name: value for name, value in options.items() if not name.startswith("lora_")} | settings
    expected = finetune(**options, out_dir=tmp_path / "uninterrupted")
    finetune(**options | ONE_STEP, out_dir=tmp_path / "run")
    result = finetune(**options, out_dir=tmp_path / "run")
    assert (result.train_loss, result.val_loss) == (expected.train_loss, expected.val_loss)


@pytest.mark.slow
def test_a_run_outlives_its_initial_adapter(options, uninterrupted, stopped_once, tmp_path):
    first = shutil.copytree(uninterrupted.adapter_dir, tmp_path / "first")
    options = options | {"train.max_steps": 3, "initial_adapter": first, "out_dir": tmp_path / "run"}
    expected = litlora.finetune_lora(**options | {"out_dir": tmp_path / "uninterrupted"})
    litlora.finetune_lora(**options | ONE_STEP)
    with pytest.raises(litlora.OptionError, match="initial_adapter was"):
        litlora.finetune_lora(**options | {"initial_adapter": stopped_once})
    moved = first.rename(tmp_path / "moved")
    assert litlora.finetune_lora(**options | ONE_STEP | {"initial_adapter": moved}).steps == 2
    shutil.rmtree(moved)
    assert_identical(litlora.finetune_lora(**options), expected)


def test_a_checkpoint_and_its_run_are_not_taken_for_each_other(options, stopped, capsys):
    with pytest.raises(litlora.OptionError, match="name the folder that holds its checkpoints"):
        litlora.finetune_lora(**options, out_dir=stopped / "step-000001")
    assert main(["finetune_lora", "model", "--resume", str(stopped)]) == 2
    assert "Name the run's folder with --out_dir" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["finetune_lora", "model", "--resume", "--print_config"])
    assert "resume: true" in capsys.readouterr().out
    shutil.rmtree(stopped / "final")
    with pytest.raises(litlora.CheckpointError, match=r"has no final/ yet.*step-000001"):
        litlora.load(stopped)
