"""Adapters that PEFT saved with settings which our runs never use."""

import copy
import shutil

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import litlora
from tests import oracles, tiny
from tests.export.adapters import TOKENS, logits
from tests.quant import folders
from tests.runs import assert_same_training, run_together

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

EXACT = {"accelerator": "cpu", "precision": "32-true"}
MODELS = {
    "tied": {"tie_word_embeddings": True},
    "untied": {"model_type": "qwen3", "attention_bias": True},
    "gemma3": {"model_type": "gemma3"},
    "gpt2": {"model_type": "gpt2"},
    "mixtral": {"model_type": "mixtral", "num_local_experts": 3, "intermediate_size": 44},
}
ENDS = ["embed_tokens", "lm_head"]
CASES = {  # The model, the rows that its embedding was resized to, and PEFT's settings
    "saved ends": ("untied", None, {"modules_to_save": ENDS}),
    "saved tied head": ("tied", None, {"modules_to_save": ["lm_head"]}),
    "saved tied embedding": ("tied", None, {"modules_to_save": ["embed_tokens"]}),
    "saved and kept tied": ("tied", None, {"modules_to_save": ENDS, "ensure_weight_tying": True}),
    "saved and grown": ("tied", 270, {"modules_to_save": ENDS}),
    "one saved and grown": ("tied", 270, {"modules_to_save": ["embed_tokens"]}),
    "saved and shrunk": ("untied", 258, {"modules_to_save": ENDS}),
    "only grown": ("untied", 270, {}),
    "saved norms and linear": ("untied", None, {"modules_to_save": ["norm", "k_proj"]}),
    "saved transposed": ("gpt2", None, {"target_modules": ["c_attn", "wpe"], "modules_to_save": ["c_fc", "wte"]}),
    "saved router": ("mixtral", None, {"target_modules": ["q_proj"], "modules_to_save": ["gate"]}),
    "biases": ("untied", None, {"bias": "all"}),
    "embedding": ("tied", None, {"target_modules": ["embed_tokens", "v_proj"]}),
    "embedding alone with DoRA": ("untied", None, {"target_modules": ["embed_tokens"], "use_dora": True}),
    "both ends grown": ("tied", 270, {"target_modules": [*ENDS, "v_proj"]}),
    "both ends kept tied": ("tied", None, {"target_modules": [*ENDS, "v_proj"], "ensure_weight_tying": True}),
    "ranks by pattern": ("tied", None, {"rank_pattern": {"1.self_attn.q_proj": 6, "up_proj": 2}, "use_rslora": True}),
    "alphas by pattern": ("untied", None, {"alpha_pattern": {"^model.layers.0.*": 11}, "use_dora": True}),
    "embedding's own rank": ("tied", None, {"target_modules": ENDS, "rank_pattern": {"embed_tokens": 2}}),
    "first block": ("tied", None, {"layers_to_transform": 0}),
    "blocks with a gap": ("untied", None, {"layers_to_transform": [0, 2]}),
    "other parts in each block": (
        "tied",
        None,
        {"target_modules": r".*(0\.self_attn\.v|1\.mlp\.gate|2\.mlp\.up)_proj"},
    ),
    "excluded": ("tied", None, {"exclude_modules": ["1.self_attn.q_proj"]}),
    "vision": ("gemma3", None, {"target_modules": ["q_proj", "v_proj", "up_proj", "embed_tokens"]}),
    "vision with DoRA": ("gemma3", None, {"use_dora": True, "modules_to_save": ["multi_modal_projector", "lm_head"]}),
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return {name: tiny.write_checkpoint(tmp_path_factory.mktemp("model"), **MODELS[name]) for name in MODELS}


def resized(base, rows):
    model = oracles.transformers_model(base)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    return model


def saved_by_peft(base, folder, rows=None, trains=lambda name: True, **settings):
    """Returns what PEFT makes of the files."""
    torch.manual_seed(0)
    settings = copy.deepcopy(settings)  # PEFT changes the lists that it is given.
    config = LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "up_proj"]} | settings)
    peft = get_peft_model(resized(base, rows), config)
    for name, parameter in oracles.peft_parameters(peft).items():
        parameter.data += 0.1 * torch.randn_like(parameter) * trains(name)
    peft.save_pretrained(folder)
    if rows and rows > tiny.SHAPE["vocab_size"]:
        tokenizer = AutoTokenizer.from_pretrained(base)
        tokenizer.add_tokens([f"<{token}>" for token in range(len(tokenizer), rows)])
        tokenizer.save_pretrained(folder)
    return PeftModel.from_pretrained(resized(base, rows), folder).eval()


def assert_logits(llm, oracle, tokens=TOKENS):
    torch.testing.assert_close(llm.logits(tokens.tolist(), last=99)[0], logits(oracle, tokens), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_it_loads_generates_and_merges_as_in_peft(case, bases, tmp_path):
    name, rows, settings = CASES[case]
    peft = saved_by_peft(bases[name], tmp_path / "adapter", rows, **settings)
    tokens = torch.cat([TOKENS, torch.tensor([[(rows or 258) - 1, 4]])], 1)
    with litlora.load(tmp_path / "adapter", **EXACT) as llm:
        assert_logits(llm, peft, tokens)
        prompt = torch.tensor([llm.tokenizer.encode_prompt(question := llm.tokenizer.decode(tokens[0, -2:-1]))])
        expected = peft.generate(input_ids=prompt, max_new_tokens=4, do_sample=False)[0, prompt.shape[1] :]
        assert llm.generate(question, max_new_tokens=4) == llm.tokenizer.decode(expected[expected != 257])
        found = llm.base.logits(tokens.tolist(), last=99)[0][: TOKENS.shape[1], : tiny.SHAPE["vocab_size"]]
        torch.testing.assert_close(found, logits(oracles.transformers_model(bases[name])), atol=1e-4, rtol=1e-4)

    result = litlora.merge_lora(tmp_path / "adapter", accelerator="cpu")
    merged = oracles.transformers_model(result.out_dir)
    torch.testing.assert_close(logits(merged, tokens), logits(peft, tokens), atol=1e-4, rtol=1e-4)
    assert result.drift.divergence < 1e-6
    if name == "gemma3":
        image = torch.randn(1, 3, 224, 224)
        ours, theirs = (model.model for model in (merged, peft.get_base_model()))
        torch.testing.assert_close(
            *(m.vision_tower(image).last_hidden_state for m in (ours, theirs)), atol=1e-4, rtol=0
        )
        torch.testing.assert_close(
            *(dict(m.multi_modal_projector.named_parameters()).popitem()[1] for m in (ours, theirs))
        )


@pytest.mark.slow
@pytest.mark.parametrize("stream_layers", [False, True])
def test_swapping_adapters_leaves_none_of_their_weights_behind(stream_layers, bases, tmp_path):
    plain = oracles.transformers_model(bases["tied"])
    first = saved_by_peft(bases["tied"], tmp_path / "first", modules_to_save=["lm_head", "norm"])
    second = saved_by_peft(bases["tied"], tmp_path / "second", target_modules=["embed_tokens"])
    for start in (tmp_path / "first", bases["tied"]):
        llm = litlora.load(start, stream_layers=stream_layers, **EXACT)
        for path, oracle in ((tmp_path / "second", second), (None, plain), (tmp_path / "first", first)):
            llm.load_adapter(path)
            assert_logits(llm, oracle)
    assert stream_layers or llm.model.blocks[0].qkv.weight.data_ptr() == llm.base.model.blocks[0].qkv.weight.data_ptr()


def test_saved_modules_go_with_a_quantised_base(tmp_path):
    dense = tiny.write_checkpoint(tmp_path / "dense", hidden_size=64, intermediate_size=128, head_dim=16)
    packed = folders.write_variant(dense, tmp_path / "packed", "gptq")
    twin = folders.write_dense_twin(packed, tmp_path / "twin", None)
    peft = saved_by_peft(twin, tmp_path / "adapter", modules_to_save=[*ENDS, "k_proj"])
    llm = litlora.load(tmp_path / "adapter", base_model=packed, **EXACT)
    assert_logits(llm, peft)
    assert_logits(llm.base, oracles.transformers_model(twin))
    merged = litlora.merge_lora(tmp_path / "adapter", base_model=packed, **EXACT).out_dir
    torch.testing.assert_close(logits(oracles.transformers_model(merged)), logits(peft), atol=1e-4, rtol=1e-4)


def test_evaluate_keeps_a_template_whose_tokens_only_the_adapter_has(bases, tmp_path):
    peft = saved_by_peft(bases["tied"], tmp_path, 270, modules_to_save=ENDS)
    (tmp_path / "chat_template.jinja").write_text(tiny.TEMPLATE.replace("<|start|>", "<269>"))
    report = litlora.evaluate(tmp_path, data=[{"prompt": "Hi", "completion": "Yo"}], exact_match=False, **EXACT)
    tokens = torch.tensor(
        [AutoTokenizer.from_pretrained(tmp_path).encode("<269>user\nHi<|end|><269>assistant\nYo<|end|>")]
    )
    expected = torch.nn.functional.cross_entropy(logits(peft, tokens)[-4:-1], tokens[0, -3:])
    assert report["tuned"]["loss"] == pytest.approx(expected.item(), rel=1e-4)


def test_vision_tensors_are_read_as_transformers_4_named_them(bases, tmp_path):
    saved_by_peft(bases["gemma3"], tmp_path / "new")
    old = shutil.copytree(tmp_path / "new", tmp_path / "old")
    tensors = load_file(old / "adapter_model.safetensors")

    def renamed(key):
        key = key.replace("vision_model.", "").replace("model.vision_tower.", "vision_tower.vision_model.")
        return key.replace("model.language_model.", "language_model.model.")

    save_file({renamed(key): tensor for key, tensor in tensors.items()}, old / "adapter_model.safetensors")
    merged = (litlora.merge_lora(tmp_path / n, out_dir=tmp_path / f"{n}-merged", check=False) for n in ("old", "new"))
    torch.testing.assert_close(*(load_file(each.out_dir / "model.safetensors") for each in merged), atol=0, rtol=0)


def test_a_small_change_of_a_saved_module_survives_in_bfloat16(bases, tmp_path):
    saved_by_peft(bases["untied"], tmp_path / "adapter", modules_to_save=["lm_head"])
    path, key = tmp_path / "adapter/adapter_model.safetensors", "base_model.model.lm_head.weight"
    save_file((tensors := load_file(path)) | {key: torch.full_like(tensors[key], 1.001)}, path)
    merged = litlora.merge_lora(tmp_path / "adapter", precision="bf16-true", check=False).out_dir
    assert load_file(merged / "model.safetensors")["lm_head.weight"].float().mean() == pytest.approx(1.001, abs=2e-4)


def test_a_tensor_without_a_place_or_a_deeper_base_is_refused(bases, tmp_path):
    saved_by_peft(bases["tied"], tmp_path / "adapter")
    with pytest.raises(litlora.CheckpointError, match=r"layers\.3\..* is missing"):
        litlora.load(tmp_path / "adapter", base_model=tiny.write_checkpoint(tmp_path / "deep", num_hidden_layers=4))
    tensors = load_file(path := tmp_path / "adapter/adapter_model.safetensors")
    for name, message in (("score", "no place for .*score"), ("model.norm", "norm.weight is of another shape")):
        save_file(tensors | {f"base_model.model.{name}.weight": torch.ones(5)}, path)
        for command in (litlora.load, litlora.merge_lora):
            with pytest.raises(litlora.CheckpointError, match=message):
                command(tmp_path / "adapter")


@pytest.mark.parametrize("case", ["saved tied head", "embedding", "vision"])
def test_gguf_points_to_merging_rather_than_drop_a_tensor(case, bases, tmp_path):
    name, _, settings = CASES[case]
    saved_by_peft(bases[name], tmp_path / "adapter", **settings)
    with pytest.raises(litlora.CheckpointError, match="Merge it with `litlora merge_lora`"):
        litlora.export_gguf(tmp_path / "adapter")


TRAINED_ON = ["saved tied head", "saved and kept tied", "saved and grown", "saved norms and linear", "biases"]
TRAINED_ON += ["both ends grown", "embedding's own rank", "blocks with a gap", "vision with DoRA"]


@pytest.mark.slow
@pytest.mark.parametrize("case", TRAINED_ON)
def test_a_run_keeps_the_other_tensors_and_peft_loads_its_result(case, bases, tmp_path):
    name, rows, settings = CASES[case]
    before = saved_by_peft(bases[name], tmp_path / "adapter", rows, **settings)
    rows_of_data = [{"text": f"river <{rows - 1}> stone" if rows else "river stone"}] * 2
    options = {"initial_adapter": tmp_path / "adapter", "data": rows_of_data, "train.max_steps": 2, "eval.samples": 0}
    run = litlora.finetune_lora(bases[name], **options | EXACT | {"optimizer.lr": 0.01}, out_dir=tmp_path / "run")
    text = torch.tensor([AutoTokenizer.from_pretrained(run.adapter_dir).encode(rows_of_data[0]["text"])])
    tokens = torch.cat([text, torch.tensor([[257]])], 1)
    expected = F.cross_entropy(logits(before, tokens)[:-1], tokens[0, 1:]).item()
    assert run.train_loss[0] == pytest.approx(expected, rel=1e-4)
    shutil.rmtree(tmp_path / "adapter")
    after = PeftModel.from_pretrained(resized(bases[name], rows), run.adapter_dir).eval()
    with litlora.load(run.adapter_dir, **EXACT) as llm:
        assert_logits(llm, after, tokens)
    old, new = (dict(model.named_parameters()) for model in (before, after))
    moved = {key for key in old if old[key].shape == new[key].shape and not torch.equal(old[key], new[key])}
    assert moved and all(".lora_" in key and "vision" not in key for key in moved)


def test_what_cannot_train_on_from_an_adapter_is_refused(bases, tmp_path):
    for case, options, message in (
        ("saved ends", {"new_tokens": ["<a>"]}, "can't hold new_tokens"),
        ("embedding alone with DoRA", {}, "nothing would train"),
    ):
        saved_by_peft(bases["untied"], tmp_path / case, **CASES[case][2])
        with pytest.raises(litlora.OptionError, match=message):
            litlora.finetune_lora(bases["untied"], initial_adapter=tmp_path / case, out_dir=tmp_path / "run", **options)


@pytest.mark.parametrize(("name", "settings"), [("tied", CASES["other parts in each block"][2]), ("gemma3", {})])
def test_a_run_trains_on_from_any_layers_and_an_untrained_vision_tower(name, settings, bases, small_run, tmp_path):
    peft = saved_by_peft(bases[name], tmp_path / "adapter", trains=lambda key: "vision" not in key, **settings)
    options = {"checkpoint_dir": bases[name], "initial_adapter": tmp_path / "adapter", "optimizer.lr": 0.0}
    run = litlora.finetune_lora(**small_run | options | {"lora_r": 3, "eval.samples": 0}, out_dir=tmp_path / "run")
    torch.testing.assert_close(logits(oracles.peft_model(bases[name], run.adapter_dir)), logits(peft))


@pytest.mark.slow
def test_ranks_agree_on_blocks_without_adapters_after_one_with(bases, small_run, tmp_path):
    saved_by_peft(bases["tied"], tmp_path / "adapter", layers_to_transform=[1])
    options = small_run | {"checkpoint_dir": bases["tied"], "initial_adapter": tmp_path / "adapter", "lora_r": 3}
    expected = run_together({"one": options}, 1, tmp_path / "one")["one"]
    policies = {name: options | {"wrap_policy": name} for name in ("block", "frozen_linear", "ignored_states")}
    for result in run_together(policies, 2, tmp_path / "two").values():
        assert_same_training(result, expected)
