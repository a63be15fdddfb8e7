import pytest

from litlora import OptionError
from litlora.cli import COMMANDS
from litlora.options import foreign
from litlora.options.parser import option_types, parse_options
from litlora.options.run import FinetuneOptions


@pytest.mark.parametrize(
    ("command", "arguments", "ours"),
    [
        ("finetune_lora", "m --gradient_accumulation_steps 4", "train.global_batch_size"),
        ("finetune_lora", "m --dataset rows.jsonl", "data.path"),
        ("finetune_lora", "m --learning_rate 1e-4", "optimizer.lr"),
        ("finetune_lora", "m --learning-rate=1e-4", "optimizer.lr"),
        ("finetune_lora", "m --train.learning_rate 1e-4", "optimizer.lr"),
        ("plan", "m --load_in_4bit", "quantize"),
        ("generate", "m --prompt a --max_tokens 5", "max_new_tokens"),
        ("generate", "m --prompt a --max_length 5", "max_new_tokens"),
        ("evaluate", "m --dataset rows.jsonl", "data.path"),
    ],
)
def test_a_foreign_flag_gets_our_equivalent(command, arguments, ours):
    with pytest.raises(OptionError, match=f"Use `{ours}`"):
        COMMANDS[command].parse(arguments.split())


def test_a_foreign_recipe_gets_one_error_for_all_its_keys(tmp_path):
    recipe = tmp_path / "axolotl.yml"
    recipe.write_text("base_model: m\nlora_r: 8\nsequence_len: 512\nsample_packing: true\nnum_epochs: 2\n")
    recipe.write_text(recipe.read_text() + "eos_token: x\nweight_decay: 0.1\n")
    with pytest.raises(OptionError) as caught:
        parse_options(None, recipe, {})
    assert [line.split(".")[0].strip() for line in str(caught.value).splitlines()[1:]] == [
        "'base_model': Use `checkpoint_dir`",
        "'sequence_len': Use `train",
        "'sample_packing': Leave it out",
        "'num_epochs': Use `train",
        "'eos_token': Leave it out",
        "'weight_decay': Use `optimizer",
    ]


def test_python_arguments_are_explained_too():
    with pytest.raises(OptionError, match=r"'per_device_train_batch_size' and 'gradient_accumulation_steps'.*times"):
        parse_options("m", None, {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4})


def test_each_equivalent_exists_and_no_name_is_ours_or_listed_twice():
    known = option_types(FinetuneOptions)
    assert {row.ours for row in foreign.TRAINING} - {""} <= known.keys()
    theirs = [name for row in foreign.TRAINING for name in row.theirs.split()]
    assert len(theirs) == len({*theirs} - known.keys())
