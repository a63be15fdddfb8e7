import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import litlora
from litlora.checkpoint import write
from litlora.cli import main
from litlora.export import staging
from litlora.export.changes import Changes
from litlora.export.merge import round_stochastically
from tests import oracles, tiny
from tests.export.adapters import answer, logits, write_random_adapter
from tests.families.variants import DECODERS, spell_as_transformers_4, write_variant
from tests.quant import folders
from tests.tiny import FACTS

NEW_TOKENS = ["river", "stone", "north", "sun", "Say it", "again", ": "]  # Two more than the embedding has room for


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(write, "READ_ELEMENTS", 500)


@pytest.fixture
def adapter(tied_llama, tmp_path):
    return write_random_adapter(tied_llama, tmp_path / "final", head=False)


def assert_merges_as_peft_runs(base, adapter, **options):
    merged = litlora.merge_lora(adapter, **options)
    loader = oracles.auto_class(AutoConfig.from_pretrained(base))
    model, found = loader.from_pretrained(merged.out_dir, attn_implementation="eager", output_loading_info=True)
    assert not any(found.values())
    torch.testing.assert_close(logits(model), logits(oracles.peft_model(base, adapter)), atol=1e-4, rtol=1e-4)
    assert merged.drift.divergence < 1e-6 < 1e-3 < merged.drift.effect
    return merged.out_dir


def read_config(folder, name="config.json"):
    return json.loads((folder / name).read_text())


@pytest.mark.slow
@pytest.mark.parametrize("name", [*DECODERS, "phi normed and tied", "llama in several files"])
def test_transformers_runs_the_merged_model_as_peft_runs_the_adapter(name, tmp_path):
    base = write_variant(name, tmp_path / "base")
    if name == "gpt2":
        spell_as_transformers_4(base)
    merged = assert_merges_as_peft_runs(base, write_random_adapter(base, tmp_path / "final"))
    assert read_config(merged)["tie_word_embeddings"] is False


@pytest.mark.slow
def test_a_tied_head_without_an_adapter_stays_tied_and_bin_weights_become_safetensors(tied_llama, tmp_path):
    base = shutil.copytree(tied_llama, tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(oracles.transformers_model(tied_llama).state_dict(), base / "pytorch_model.bin")
    merged = assert_merges_as_peft_runs(base, write_random_adapter(base, tmp_path / "final", False, first_layer=1))
    assert read_config(merged)["tie_word_embeddings"] and "lm_head.weight" not in load_file(
        merged / "model.safetensors"
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nf4", "gptq"])
def test_the_adapter_is_merged_into_the_quantised_weights_that_it_was_trained_on(kind, tmp_path):
    base = tiny.write_checkpoint(tmp_path / "dense", hidden_size=64, intermediate_size=128, head_dim=16)
    quantize = "nf4" if kind == "nf4" else None
    source = base if quantize else folders.write_variant(base, tmp_path / "packed", kind)
    adapter = write_random_adapter(source, tmp_path / "final", first_layer=1)
    (adapter / "hyperparameters.yaml").write_text(json.dumps({"quantize": quantize}))
    merged = assert_merges_as_peft_runs(
        folders.write_dense_twin(source, tmp_path / "twin", quantize), adapter, precision="32-true"
    )
    assert "quantization_config" not in read_config(merged)
    if quantize:
        assert_merges_as_peft_runs(base, adapter, base_weights="stored", out_dir=tmp_path / "stored")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt2", {"lora_dora": True, "lora_head": True}),
        ("llama tied", {"lora_rslora": True, "new_tokens": NEW_TOKENS}),
        ("qwen2", {"lora_dora": True, "new_tokens": NEW_TOKENS}),
    ],
)
def test_dora_rslora_and_new_tokens_are_merged(name, options, small_run, tmp_path):
    base = write_variant(name, tmp_path / "base")
    run = litlora.finetune_lora(**small_run | options | {"checkpoint_dir": base}, out_dir=tmp_path / "run")
    merged = litlora.merge_lora(run.out_dir).out_dir
    tokens = AutoTokenizer.from_pretrained(merged)("Say it again: river stone north", return_tensors="pt").input_ids
    assert (tokens.max() >= tiny.SHAPE["vocab_size"]) == ("new_tokens" in options)
    expected = logits(AutoPeftModelForCausalLM.from_pretrained(run.adapter_dir).eval(), tokens)
    found = logits(AutoModelForCausalLM.from_pretrained(merged), tokens)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(litlora.CheckpointError, match="new tokens" if "new_tokens" in options else "DoRA"):
        litlora.export_gguf(run.out_dir)


def test_the_merged_model_says_what_was_learned_and_stops(overfitted, tmp_path, capsys):
    assert main(["merge_lora", str(overfitted.out_dir), "--out_dir", str(tmp_path), "--precision", "bf16-true"]) == 0
    printed = capsys.readouterr().out
    assert re.search(
        r"Merge check passed.*\n.* is \d.\de-\d\d per token \(limit .*\n.*\n.* the run's examples", printed
    )
    assert all(len(line) <= 100 for line in printed.splitlines() if "/" not in line)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert model.dtype == torch.bfloat16
    assert {question: answer(model, tmp_path, question) for question in FACTS} == FACTS


def test_the_base_models_defaults_and_sentencepiece_file_are_carried(tied_llama, tmp_path):
    base = shutil.copytree(tied_llama, tmp_path / "base")
    (base / "generation_config.json").write_text('{"eos_token_id": 5, "do_sample": true, "temperature": 0.6}')
    (base / "tokenizer.model").write_bytes(b"pieces")
    merged = litlora.merge_lora(write_random_adapter(base, tmp_path / "final"), check=False).out_dir
    expected = {"eos_token_id": [5, 257], "do_sample": True, "temperature": 0.6}
    assert read_config(merged, "generation_config.json") == expected
    assert (merged / "tokenizer.model").read_bytes() == b"pieces"
    assert read_config(merged, "tokenizer_config.json")["added_tokens_decoder"]["257"]["content"] == "<|end|>"
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in merged.iterdir())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_keeps_a_change_that_nearest_rounding_would_undo(dtype):
    weights = torch.tensor([1.0, -1.5]).repeat(50_000, 1)
    change, generator = torch.finfo(dtype).eps / 10, torch.Generator().manual_seed(0)
    assert torch.equal((weights + change).to(dtype).float(), weights)
    kept = round_stochastically(weights + change, dtype, generator).float() - weights
    assert kept.mean(0).tolist() == pytest.approx([change, change], rel=0.05)
    assert torch.equal(round_stochastically(weights, dtype, generator).float(), weights)


@pytest.mark.slow
def test_a_small_change_survives_in_a_bfloat16_model(tied_llama, tmp_path):
    base = shutil.copytree(tied_llama, tmp_path / "base")
    before = {name: t.bfloat16() for name, t in load_file(base / "model.safetensors").items()}
    save_file(before, base / "model.safetensors")
    adapter = write_random_adapter(base, tmp_path / "final", head=False)
    tiny.edit_json(adapter / "adapter_config.json", lora_alpha=0.01)

    def change(folder, **options):
        after = load_file(litlora.merge_lora(adapter, out_dir=folder, **options).out_dir / "model.safetensors")
        return torch.cat([(after[name].float() - before[name].float()).flatten() for name in before])

    exact, rounded = change(tmp_path / "exact", precision="32-true"), change(tmp_path / "rounded")
    assert read_config(tmp_path / "rounded")["dtype"] == "bfloat16"
    assert (exact @ rounded / (exact @ exact)).item() == pytest.approx(1, abs=0.1)


def test_a_wrong_merge_is_an_error_and_leaves_nothing(adapter, monkeypatch, capsys):
    of = Changes.of
    monkeypatch.setattr(Changes, "of", lambda *given: replace(of(*given), scale=1.0))
    assert main(["merge_lora", str(adapter)]) == 1
    assert "does not predict as the adapter does" in capsys.readouterr().err
    assert list(adapter.parent.iterdir()) == [adapter]
    assert litlora.merge_lora(adapter, max_drift=10).drift.divergence > 0.02


def test_nothing_is_written_over_a_model_or_into_the_base(adapter, tied_llama):
    for out_dir, message in [
        (adapter, "not an empty folder"),
        (tied_llama, "base model's"),
        (tied_llama / "new", "base"),
    ]:
        with pytest.raises(litlora.OptionError, match=message):
            litlora.merge_lora(adapter, out_dir=out_dir)
    assert not (tied_llama / "new").exists()


def test_a_disk_without_room_is_found_first(adapter, monkeypatch):
    usage = shutil.disk_usage(adapter)
    monkeypatch.setattr(staging.shutil, "disk_usage", lambda path: usage._replace(free=10**6))
    with pytest.raises(litlora.OptionError, match="GB free"):
        litlora.merge_lora(adapter)
    assert list(adapter.parent.iterdir()) == [adapter]


def test_weights_that_overflow_float16_are_refused(adapter):
    tiny.edit_json(adapter / "adapter_config.json", lora_alpha=1e9)
    with pytest.raises(litlora.CheckpointError, match="not finite in"):
        litlora.merge_lora(adapter, precision="16-true", check=False)
    assert list(adapter.parent.iterdir()) == [adapter]


def test_a_plain_model_or_another_base_is_refused(adapter, tied_llama, tmp_path):
    with pytest.raises(litlora.CheckpointError, match="is not an adapter"):
        litlora.merge_lora(tied_llama)
    shallow = tiny.write_checkpoint(tmp_path / "shallow", num_hidden_layers=2)
    with pytest.raises(litlora.CheckpointError, match="does not fit"):
        litlora.merge_lora(adapter, pretrained_checkpoint_dir=shallow)
