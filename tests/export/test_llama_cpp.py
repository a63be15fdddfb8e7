"""Against the real llama.cpp, which .ci/run installs in the folder that LLAMA_CPP names."""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import litlora
from litlora.chat_format.served_template import served_template
from litlora.export.gguf_adapter import ARCHITECTURES
from tests import oracles, tiny
from tests.export.adapters import TEXT, answer, logits, write_random_adapter
from tests.export.prompts import STYLES, cases, free_port, post, source_of
from tests.families import variants
from tests.tiny import FACTS

LLAMA_CPP = Path(os.environ.get("LLAMA_CPP", "absent"))
pytestmark = pytest.mark.skipif(not (LLAMA_CPP / "source").exists(), reason="needs llama.cpp: see .ci/run")

# Some architectures need heads that fill the width.
SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
GEMMA = {"query_pre_attn_scalar": 8}
EXPERTS = {"num_local_experts": 12, "num_experts_per_tok": 2}  # As text, "10" would sort before "2".
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
HYBRID = {
    "rope_parameters": MROPE["rope_parameters"] | {"partial_rotary_factor": 1.0},
    "num_hidden_layers": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
GEMMA4 = {"global_head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 |= {"vocab_size": 258, "pad_token_id": 0}
SETTINGS = {
    "qwen3_vl": MROPE,
    "qwen3_5": HYBRID,
    "qwen3_5_moe": HYBRID | variants.SHARED_EXPERT,
    "gemma4": GEMMA4 | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 258},
    "gemma4_text": GEMMA4 | variants.GEMMA4_EXPERTS | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True},
    "gpt_oss": EXPERTS | variants.rope("default"),
    "olmo3": {"num_hidden_layers": 4},
    "lfm2": {"full_attn_idxs": [1], "block_multiple_of": 16},
    "gemma2": GEMMA,
    # The converter cuts the embedding to the tokenizer, and llama.cpp needs a sixth layer, which attends to all.
    **dict.fromkeys(("gemma3", "gemma3_text"), GEMMA | {"vocab_size": 258, "num_hidden_layers": 6}),
    "llama": {"tie_word_embeddings": False},
    "mixtral": EXPERTS,
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 16, "norm_topk_prob": True},
}

NAMES = [name for name in ARCHITECTURES if name not in ("qwen3_5_text", "qwen3_5_moe_text")]  # As their wrappers


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A base model of each family, and a run on one of them that is merged. Each has its GGUF beside it."""
    root = tmp_path_factory.mktemp("llama_cpp")
    bases = [tiny.write_checkpoint(root / name, name, **SHAPE | SETTINGS.get(name, {})) for name in NAMES]
    litlora.finetune_lora(
        root / "llama",
        data=[{"prompt": prompt, "completion": answer} for prompt, answer in FACTS.items()],
        **{"data.val_split_fraction": 0, "train.max_steps": 100, "optimizer.lr": 0.01},
        lora_head=True,
        accelerator="cpu",
        out_dir=root / "run",
    )
    merged = litlora.merge_lora(root / "run").out_dir
    adapter = write_random_adapter(root / "qwen3_5", root / "qwen3_5 adapter", head=False)
    fused = [shutil.copytree(root / "qwen3_5", root / "qwen3_5 fused base"), root / "qwen3_5 fused merge"]
    litlora.merge_lora(adapter, out_dir=fused[1], check=False)
    run(sys.executable, Path(__file__).with_name("convert.py"), LLAMA_CPP / "source", *bases, merged, *fused)
    return root


def run(*command):
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def llama(program, model, *flags):
    exact = ["--threads", "1", "--ctx-size", "256", "--flash-attn", "off", "-ctk", "f32", "-ctv", "f32", "--offline"]
    return [LLAMA_CPP / "bin" / program, "--model", f"{model}.gguf", *exact, *flags]


@contextlib.contextmanager
def serving(model, *flags):
    port = free_port()
    command = llama("llama-server", model, "--host", "127.0.0.1", "--port", str(port), *flags)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            assert any("all slots are idle" in line for line in server.stdout)
            yield port
        finally:
            server.kill()


def served_answers(model, *flags):
    with serving(model, *flags) as port:
        return {question: ask(port, question)["content"] for question in FACTS}


def ask(port, question, **more):
    request = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": 80, **more}
    return post(port, "/v1/chat/completions", request)["choices"][0]["message"]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_llama_cpp_gives_pefts_logits(name, root, tmp_path):
    adapter = write_random_adapter(
        root / name, tmp_path / "final", name in ("llama", "qwen2"), rank_stabilised=name == "qwen3"
    )
    flags = ["--lora", litlora.export_gguf(adapter) / "adapter.gguf", "--prompt", TEXT]
    run(*llama("llama-debug", root / name, *flags, "--save-logits", "--logits-output-dir", tmp_path))
    tokens = torch.tensor(np.fromfile(tmp_path / f"llamacpp-{name}-tokens.bin", np.int32))[None].long()
    found = torch.tensor(np.fromfile(tmp_path / f"llamacpp-{name}.bin", np.float32))
    expected = logits(oracles.peft_model(root / name, adapter), tokens)[-1]
    # Its GELU is a float16 table, whose errors Gemma 4's unscaled attention scores enlarge.
    torch.testing.assert_close(found, expected, atol=3e-2 if name.startswith("gemma4") else 5e-3, rtol=0)


def test_the_fused_form_adds_what_merging_adds_to_the_converted_weights(root):
    gguf = pytest.importorskip("gguf")
    files = (
        root / "qwen3_5 fused base.gguf",
        root / "qwen3_5 fused merge.gguf",
        litlora.export_gguf(root / "qwen3_5 adapter"),
    )
    base, merged, adapter = (
        {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}
        for path in (*files[:2], files[2] / "adapter-fused.gguf")
    )
    assert "blk.0.attn_qkv_gate.weight.lora_a" in adapter and {name[:-7] for name in adapter} <= base.keys()
    for name, weight in base.items():
        a, b = (adapter.get(f"{name}.lora_{factor}") for factor in "ab")
        np.testing.assert_allclose(weight + (0 if a is None else 7 / len(a) * b @ a), merged[name], atol=1e-5)


def test_an_overfitted_fact_is_reproduced_by_peft_transformers_and_llama_cpp(root, capsys):
    base, adapter, merged = root / "llama", root / "run/final", root / "run/merged"
    peft, merged_model = oracles.peft_model(base, adapter), AutoModelForCausalLM.from_pretrained(merged)
    assert {question: answer(peft, adapter, question) for question in FACTS} == FACTS
    assert {question: answer(merged_model, merged, question) for question in FACTS} == FACTS
    with peft.disable_adapter():
        assert all(answer(peft, adapter, question) != fact for question, fact in FACTS.items())

    litlora.export_gguf(root / "run")
    (printed,) = (line for line in capsys.readouterr().out.splitlines() if "llama-server -m base.gguf" in line)
    assert served_answers(base, *shlex.split(printed)[3:]) == FACTS
    assert served_answers(merged, "--jinja") == FACTS


@pytest.mark.parametrize("style", STYLES)
def test_llama_cpp_renders_prompts_as_they_were_trained(style, root, tmp_path):
    source = source_of(root / "llama", style)
    (template := tmp_path / "template").write_text(served_template(source.tokenizer, STYLES[style]))
    with serving(root / "llama", "--jinja", "--chat-template-file", template) as port:
        for messages, expected in cases(source):
            assert post(port, "/apply-template", {"messages": messages})["prompt"] == expected


@pytest.mark.slow
def test_a_plain_run_with_tools_gives_tool_calls_also_with_the_template_of_0_2(root, tmp_path, capsys):
    parameters = {"type": "object", "properties": {"at": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "tide", "description": "", "parameters": parameters}}]
    call = {"type": "function", "function": {"name": "tide", "arguments": {"at": "A"}}}
    row = {"tools": tools, "messages": [{"role": "user", "content": "A?"}, {"role": "assistant", "tool_calls": [call]}]}
    settings = {"data.prompt_style": "plain", "data.val_split_fraction": 0, "eval.samples": 0, "optimizer.lr": 0.01}
    settings |= {"train.max_seq_length": 256, "train.max_steps": 200, "lora_head": True, "accelerator": "cpu"}
    adapter = litlora.finetune_lora(root / "llama", data=[row], **settings, out_dir=tmp_path).adapter_dir
    current = (template := adapter / "chat_template.jinja").read_text()
    loop = current[current.index('{{- "### Tools:') : current.index("{%- endif -%}\n{%- for message")]
    old = current.replace(loop, r"""{{- "### Tools:\n" + tools | map("tojson") | join("\n") + "\n\n" -}}""")
    for name, source in {"current": current, "old": old}.items():
        template.write_text(source)
        litlora.export_gguf(adapter, out_dir=tmp_path / name)
        (printed,) = (line for line in capsys.readouterr().out.splitlines() if "llama-server -m base.gguf" in line)
        with serving(root / "llama", *shlex.split(printed)[3:]) as port:
            (found,) = ask(port, "A?", tools=tools)["tool_calls"]
        assert (found["function"]["name"], json.loads(found["function"]["arguments"])) == ("tide", {"at": "A"})
