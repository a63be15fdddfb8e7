"""Every way in which files hold experts and multimodal names, read and merged again, against Transformers."""

import functools
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import litlora
from litlora.checkpoint.folder import Checkpoint
from litlora.checkpoint.storage import packable_layers
from litlora.model.config import Dtypes, LoRAConfig
from tests import oracles, tiny
from tests.export.adapters import TOKENS, logits, write_random_adapter
from tests.families.variants import VARIANTS
from tests.quant.cases import fp8_module

EXACT = {"accelerator": "cpu", "precision": "32-true"}
SIZES = {"gpt_oss": {"hidden_size": 64, "intermediate_size": 64}}  # Square, as in the published models


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    @functools.cache
    def folder(name):
        return tiny.write_checkpoint(tmp_path_factory.mktemp(name), name, **VARIANTS[name][1] | SIZES.get(name, {}))

    return folder


def rewritten(source, folder, change, **config):
    """`change` is given the tensors with every block's experts stacked, as Transformers holds them."""
    shutil.copytree(source, folder)
    tensors = {name: tensor.clone() for name, tensor in oracles.transformers_model(source).state_dict().items()}
    save_file({name: tensor.contiguous() for name, tensor in change(tensors)}, folder / "model.safetensors")
    tiny.edit_json(folder / "config.json", **config)
    return folder


def is_stack(name):
    return name.endswith(("experts.gate_up_proj", "experts.down_proj"))


def as_held(tensors):
    return tensors.items()


def transposed(tensors):
    return ((name, tensor.mT if is_stack(name) else tensor) for name, tensor in tensors.items())


def one_by_one(tensors, interleaved=False):
    for name, tensor in tensors.items():
        if not (match := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj(_bias)?", name)):
            yield name, tensor
            continue
        for expert, own in enumerate(tensor.mT if interleaved and not match[3] else tensor):
            halves = (own[::2], own[1::2]) if interleaved else own.chunk(2)
            for part, value in zip(("gate", "up"), halves, strict=True) if match[2] != "down" else [("down", own)]:
                yield f"{match[1]}.{expert}.{part}_proj.{'bias' if match[3] else 'weight'}", value.clone()


def renamed(old, new):
    return lambda tensors: ((re.sub(old, new, name), tensor) for name, tensor in tensors.items())


def assert_logits(folder, oracle, **options):
    with litlora.load(folder, **EXACT, **options) as llm:
        torch.testing.assert_close(llm.logits(TOKENS.tolist(), last=99)[0], logits(oracle), atol=2e-4, rtol=1e-4)


def assert_any_rows_are_read(weight):
    """A rank's shard may begin and end anywhere."""
    pieces = [weight.rows(start, start + 5) for start in range(0, weight.shape[0], 5)]
    assert torch.equal(torch.cat(pieces), weight.rows(0, weight.shape[0]))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qwen3_moe", as_held),
        ("qwen3_5_moe", as_held),
        ("qwen3_5_moe", one_by_one),
        ("qwen3_5_moe", renamed(r"^model\.language_model\.", "model.")),
        ("qwen3_5_moe", renamed(r"^model\.language_model\.", "language_model.model.")),
        ("qwen3_5_moe_text", renamed(r"^model\.", "model.language_model.")),
        ("qwen3_vl_moe", transposed),
        ("gpt_oss", functools.partial(one_by_one, interleaved=True)),
    ],
)
def test_each_layout_gives_the_same_rows_and_logits(name, change, base, tmp_path):
    folder = rewritten(base(name), tmp_path / "model", change)
    assert_logits(folder, oracles.transformers_model(base(name)))
    checkpoint = Checkpoint.open(str(folder)).with_weights()
    stacks = dict(checkpoint.stored_parameters(checkpoint.empty_model(LoRAConfig(), Dtypes())))
    for weight in stacks["blocks.0.gate_up.weight"][-2:]:
        assert_any_rows_are_read(weight)


def test_stacked_experts_are_read_from_a_bin_file(base, tmp_path):
    folder = shutil.copytree(base("gpt_oss"), tmp_path / "model")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_logits(folder, oracles.transformers_model(base("gpt_oss")))


def quantised(base, tmp_path, kind):
    """The family, a folder with quantised experts, and a plain one with the values that Transformers reads from it."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    dense = {}

    def mxfp4(tensors):
        for name, tensor in tensors.items():
            if is_stack(name):
                count, inputs, outputs = tensor.shape
                blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
                scales = torch.randint(119, 124, blocks.shape[:3], dtype=torch.uint8)
                dense[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
                yield from ((f"{name}_blocks", blocks), (f"{name}_scales", scales))
            else:
                yield name, tensor

    def fp8(tensors):
        for name in filter(is_stack, list(tensors)):
            modules, values = zip(*(fp8_module(weight, (4, 4)) for weight in tensors[name]), strict=True)
            codes, scales = (torch.stack([module[piece] for module in modules]) for piece in modules[0])
            dense[name] = torch.stack(values)
            if kind == "fp8 transposed":
                tensors |= {name: codes.mT, f"{name}_scale_inv": scales.mT}
            else:
                del tensors[name]
                tensors |= dict(one_by_one({name: codes}))
                tensors |= {f"{key}_scale_inv": value for key, value in one_by_one({name: scales})}
        return (tensors | {"model.language_model.layers.1.self_attn.k_scale": torch.ones(())}).items()

    name = {"mxfp4": "gpt_oss", "fp8 transposed": "qwen3_vl_moe", "fp8 one by one": "qwen3_5_moe"}[kind]
    config = {"quant_method": "mxfp4"} if kind == "mxfp4" else {"quant_method": "fp8", "weight_block_size": [4, 4]}
    folder = rewritten(base(name), tmp_path / "model", mxfp4 if kind == "mxfp4" else fp8, quantization_config=config)
    return folder, rewritten(base(name), tmp_path / "twin", lambda tensors: (tensors | dense).items())


@pytest.mark.parametrize("kind", ["mxfp4", "fp8 transposed", "fp8 one by one"])
def test_quantised_experts_stay_packed_train_and_merge(kind, base, tmp_path):
    folder, twin = quantised(base, tmp_path, kind)
    checkpoint = Checkpoint.open(str(folder)).with_weights()
    stacks = dict(checkpoint.stored_parameters(model := checkpoint.empty_model(LoRAConfig(), Dtypes())))
    packed = [name for name, layer in packable_layers(model) if layer.quant_format and name.startswith("blocks.0.")]
    assert packed == ["blocks.0.gate_up", "blocks.0.down"]
    for weight in stacks["blocks.0.gate_up.weight"][:2]:
        assert_any_rows_are_read(weight)
    lora, (batch, _) = LoRAConfig(tiny.BLOCK_PARTS, rank=2), tiny.one_batch(tiny.random_examples())
    models = [tiny.load_model(path, lora)[0] for path in (folder, twin)]
    for each in models:
        each(batch).sum().backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters() if p.requires_grad] for each in models))

    adapter = write_random_adapter(folder, tmp_path / "adapter", head=False)
    merged, peft = litlora.merge_lora(adapter, check=False).out_dir, oracles.peft_model(twin, adapter)
    assert_logits(adapter, peft)
    torch.testing.assert_close(logits(oracles.transformers_model(merged)), logits(peft), atol=2e-4, rtol=1e-4)
    before, after = (load_file(path / "model.safetensors") for path in (folder, merged))
    assert not any("scale" in name for name in after)
    if kind == "fp8 transposed":  # vLLM reads them only so.
        assert all(before[name].shape == after[name].shape for name in after)


@pytest.mark.gpu
def test_mxfp4_trains_and_decodes_on_a_gpu_as_on_a_cpu(base, tmp_path, capfd):
    folder, _ = quantised(base, tmp_path, "mxfp4")
    options = {"data": [{"text": "river stone"}] * 2, "train.max_steps": 2, "eval.samples": 0, "precision": "32-true"}
    options |= {"lora_r": 2, "compile": False, "cuda_graphs": False}
    runs, answers = {}, {}
    for device in ("cpu", "cuda"):
        runs[device] = litlora.finetune_lora(folder, accelerator=device, out_dir=tmp_path / device, **options)
        with litlora.load(runs["cpu"].adapter_dir, accelerator=device, precision="32-true") as llm:
            answers[device] = llm.generate("river", max_new_tokens=3)
    assert runs["cuda"].train_loss == pytest.approx(runs["cpu"].train_loss, rel=1e-3)
    assert answers["cuda"] == answers["cpu"] and "in place of dequantise" not in "".join(capfd.readouterr())


def test_a_merge_keeps_what_the_text_model_does_not_read(base, tmp_path):
    extras = {"mtp.fc.weight": torch.randn(3, 4).half(), "model.visual.clip": torch.tensor(2.5)}
    extras |= {f"mtp.layers.0.mlp.experts.0.{name}_proj.weight": torch.randn(3, 4) for name in ("gate", "up", "down")}
    folder = rewritten(base("qwen3_5_moe"), tmp_path / "model", lambda tensors: (tensors | extras).items())
    (folder / "video_preprocessor_config.json").write_text("{}")
    adapter = write_random_adapter(folder, tmp_path / "adapter", head=False)
    merged = litlora.merge_lora(adapter, check=False, precision="bf16-true").out_dir
    before, after = (load_file(path / "model.safetensors") for path in (folder, merged))
    kept = [name for name in before if name.startswith(("mtp.", "model.visual.")) or name.endswith("A_log")]
    assert before.keys() == after.keys() and all(torch.equal(before[name], after[name]) for name in kept)
    assert (merged / "video_preprocessor_config.json").exists()
