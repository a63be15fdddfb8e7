from pathlib import Path

import numpy as np
import pandas
import pytest

from litlora import OptionError
from litlora.options.data import DataOptions, rows_by_option
from litlora.options.parser import parse_options, write_recipe
from litlora.options.run import FinetuneOptions, TrainOptions

RECIPE = "checkpoint_dir: org/model\ndata: a.jsonl\nlora_r: 8\ntrain:\n  epochs: 3\noptimizer:\n  lr: 1e-4\n"


def parse(recipe, tmp_path, model=None, **overrides):
    (tmp_path / "recipe.yaml").write_bytes(recipe if isinstance(recipe, bytes) else recipe.encode())
    return parse_options(model, tmp_path / "recipe.yaml", overrides)[0]


def test_settings_beat_the_recipe_key_by_key(tmp_path):
    options = parse(RECIPE, tmp_path, Path("other"), train={"max_steps": 5}, data={"mask_prompt": False}, lora_r=4)
    assert (options.checkpoint_dir, options.lora_r, options.optimizer.lr) == ("other", 4, 1e-4)
    assert options.train == TrainOptions(epochs=3, max_steps=5)
    assert (options.data.path, options.data.mask_prompt) == ("a.jsonl", False)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows(encoding, tmp_path):
    assert parse(RECIPE.replace("\n", "\r\n").encode(encoding), tmp_path) == parse(RECIPE, tmp_path)


@pytest.mark.parametrize("text", ["\nA: ", "123", "{x}", "[INST]", "Réponse", "#### ", "~"])
def test_a_written_recipe_reads_back_the_same_without_the_token(text, tmp_path):
    data = {"path": ["a", "b"], "response_marker": text, "template_kwargs": {"enable_thinking": False, "name": text}}
    options, _ = parse_options("org/model", None, {"data": data, "grad_checkpoint": True, "access_token": "hf_secret"})
    assert options.data.response_marker == options.data.template_kwargs["name"] == text
    write_recipe(options, tmp_path / "written.yaml")
    assert "hf_secret" not in (tmp_path / "written.yaml").read_text() + repr(options)
    assert parse_options(None, tmp_path / "written.yaml", {"access_token": "hf_secret"})[0] == options


@pytest.mark.parametrize("data", [[{"text": "hello"}], {"text": ["hello"]}])
def test_rows_replace_the_recipes_data(data, tmp_path):
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    options, rows = parse_options(None, tmp_path / "recipe.yaml", {"data": data})
    assert rows == data and options.data.path is None


@pytest.mark.parametrize("group", [dict, DataOptions])
def test_rows_stand_wherever_a_path_does(group, tmp_path):
    (tmp_path / "recipe.yaml").write_text("checkpoint_dir: m\ndata: {path: a.jsonl, val_split_fraction: 0.5}")
    train, val = pandas.DataFrame({"text": ["a", "b"]}), [{"text": "c"}]
    options, rows = parse_options(None, tmp_path / "recipe.yaml", {"data": group(path=train, val_path=val, seed=3)})
    assert options.data == DataOptions(seed=3)
    assert rows_by_option(rows)["path"] is train and rows_by_option(rows)["val_path"] is val
    options, rows = parse_options(None, tmp_path / "recipe.yaml", {"data.val_path": train})
    assert options.data.path == "a.jsonl" and list(rows_by_option(rows)) == ["val_path"]
    with pytest.raises(OptionError, match="Give only one"):
        parse_options("m", None, {"data": {"val_path": train, "val_split_fraction": 0.5}})


def test_numpy_values_are_written_as_plain_ones(tmp_path):
    def settings(of):
        optimizer = {"lr": of(np.float32, 1e-4), "betas": of(np.float32, [0.8, 0.9])}
        data = {"path": of(np.str_, "a"), "template_kwargs": {"think": of(np.bool_, False)}}
        return {"lora_r": of(np.float64, 8), "optimizer": optimizer, "data": data}

    options = parse_options("m", None, settings(lambda kind, value: kind(value)))[0]
    write_recipe(options, tmp_path / "written.yaml")
    assert options == parse_options(None, tmp_path / "written.yaml", {})[0]
    assert repr(options) == repr(parse_options("m", None, settings(lambda _, value: value))[0])


def test_a_recipe_may_merge_mappings(tmp_path):
    assert parse("train: {<<: {epochs: 2, max_steps: 9}, epochs: 3}", tmp_path, "m").train.epochs == 3


def test_the_defaults_are_the_dataclasses():
    assert parse_options("org/model", None, {}) == (FinetuneOptions("org/model"), None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("lora_rank: 8", "Unknown option 'lora_rank' in .*recipe.yaml. Use `lora_r`"),
        ("epochs: 2", "Did you mean 'train.epochs'"),
        ("train:\n  epoch: 2", "Did you mean 'train.epochs'"),
        ("train: 2", "group of options"),
        ("lora_r: 0", "lora_r is 0, but must be above 0"),
        ("lora_r: many", "lora_r.*many"),
        ("lora_r: 1.5", "lora_r"),
        ("lora_r:", "lora_r"),
        ("lora_dropout: 1", "below 1"),
        ("precision: fp8", "precision.*bf16-true.*fp8"),
        ("optimizer:\n  lr: .nan", "optimizer.lr is nan"),
        ("train:\n  min_lr: 0.1", "must not exceed optimizer.lr"),
        ("devices: 0", "devices is 0"),
        ("{" + ", ".join(f"lora_{p}: false" for p in ("query", "key", "value", "projection", "mlp")) + "}", "nothing"),
        ("access_token: [hf_secret]", "must be a string"),
        ("train:\n  epochs: 3\nseed: 1\ntrain:\n  max_steps: 5", "yaml:4 .*'train' is given twice, here and on line 1"),
        ("train: {epochs: 3, epochs: 4}", "'epochs' is given twice"),
        ("train.epochs: 3\ntrain: {epochs: 4}", "'train.epochs' is set twice"),
        ("lora_r: true", "lora_r"),
        ("- a\n- b", "not a recipe"),
        ("seed: 1\naccess_token: hf_secret: x", "recipe.yaml:2 is not valid YAML"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("seed: " + "[" * 5000, "not a YAML recipe"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_recipe_gets_one_paragraph(recipe, message, tmp_path):
    with pytest.raises(OptionError, match=message) as caught:
        parse(recipe, tmp_path, "org/model")
    assert "\n" not in str(caught.value) and "hf_secret" not in str(caught.value)
