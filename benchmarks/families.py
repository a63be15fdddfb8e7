"""Other architectures, and full fine-tuning, beside Transformers at a few batch sizes."""

import argparse
import random
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.checkpoints import write_random_model
from benchmarks.peers import EVERY_WEIGHT, TARGETS
from benchmarks.runners import Case, Machine, run_litlora, run_peer
from benchmarks.tables import add_write_option, header, publish, row
from benchmarks.workloads import WORKLOADS, write_rows

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_NEOX = {"model_type": "gpt_neox"}
_GEMMA = {"model_type": "gemma3_text", "num_key_value_heads": 1}
_QWEN = {"model_type": "qwen3_moe", "num_key_value_heads": 4, "norm_topk_prob": True, "router_aux_loss_coef": 0.0}
_FEW_EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
_HYBRID = {"model_type": "qwen3_5_text", "head_dim": 256, "tie_word_embeddings": True, "full_attention_interval": 4}
_HYBRID |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4}
_GEMMA4 = {"model_type": "gemma4_text", "num_key_value_heads": 1, "head_dim": 256, "global_head_dim": 512}
_GEMMA4 |= {"use_double_wide_mlp": True, "final_logit_softcapping": 30.0, "sliding_window": 128}
_GPT_OSS = {"model_type": "gpt_oss", "head_dim": 64, "num_local_experts": 32, "num_experts_per_tok": 4}
_GPT_OSS |= {"sliding_window": 128, "router_aux_loss_coef": 0.0}


def _hybrid(kv_heads: int, linear_heads: int) -> dict[str, Any]:
    heads = dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), linear_heads)
    return _HYBRID | heads | {"num_key_value_heads": kv_heads}


def _gemma4(layer_types: list[str], sharing: int, per_layer: int, vocabulary: int) -> dict[str, Any]:
    inputs = {"hidden_size_per_layer_input": per_layer, "vocab_size_per_layer_input": vocabulary}
    return (
        _GEMMA4
        | inputs
        | {"layer_types": [f"{kind}_attention" for kind in layer_types], "num_kv_shared_layers": sharing}
    )


# On a GPU these are Pythia 1.4B, Gemma 3 1B, four blocks of Qwen3 30B-A3B, Qwen3.5 0.8B, Gemma 4 E2B and four blocks of
# gpt-oss-20b, with windows that rows outgrow. A CPU's are narrower and shallower, with the same kinds of head.
MODELS: dict[str, dict[str, tuple[tuple[int, ...], dict[str, Any]]]] = {
    "parallel": {"cpu": ((16384, 512, 2048, 6, 8), _NEOX), "gpu": ((50304, 2048, 8192, 24, 16), _NEOX)},
    "window": {
        "cpu": ((16384, 512, 1536, 6, 4), _GEMMA | {"head_dim": 128, "sliding_window": 64}),
        "gpu": ((262144, 1152, 6912, 26, 4), _GEMMA | {"sliding_window": 128}),
    },
    "experts": {
        "cpu": ((16384, 512, 1536, 4, 8), _QWEN | _FEW_EXPERTS),
        "gpu": ((151936, 2048, 6144, 4, 32), _QWEN | {"head_dim": 128}),
    },
    "hybrid": {
        "cpu": ((16384, 512, 1792, 4, 4), _hybrid(1, 8)),
        "gpu": ((248320, 1024, 3584, 24, 8), _hybrid(2, 16)),
    },
    "gemma4": {
        "cpu": ((16384, 512, 2048, 6, 3), _gemma4(["sliding", "sliding", "full"] * 2, 3, 96, 16384)),
        "gpu": ((262144, 1536, 6144, 35, 8), _gemma4((["sliding"] * 4 + ["full"]) * 7, 20, 256, 262144)),
    },
    "gpt-oss": {
        "cpu": ((16384, 512, 512, 4, 12), _GPT_OSS | {"num_key_value_heads": 2}),
        "gpu": ((201088, 2880, 2880, 4, 64), _GPT_OSS | {"num_key_value_heads": 8}),
    },
}
# Where PEFT needs other names than a Llama's for the layers that we adapt. Transformers has no SDPA for gpt-oss.
_PEER_SETTINGS = {
    "parallel": {"targets": ["query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"]},
    "hybrid": {"targets": [*TARGETS, "in_proj_qkv", "in_proj_z", "out_proj"]},
    "gpt-oss": {
        "targets": TARGETS[:4],
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
        "attention": "eager",
    },
}
_WORDS = ("the", "river", "runs", "north", "past", "a", "stone", "and", "old", "mill")  # One token each for GPT-2
_COLUMNS = (
    "Rows x micro-batches",
    "litlora, tok/s",
    "Transformers, tok/s",
    "Ratio",
    "litlora, GiB",
    "Transformers, GiB",
)


def _batched(options: dict[str, object], size: int, accumulation: int, steps: int, scratch: Path) -> Case:
    batch = {"train.global_batch_size": size * accumulation, "train.micro_batch_size": size, "train.max_steps": steps}
    return Case(f"{size} x {accumulation}", options | batch, max(2, steps // 4), scratch)


def _compared(case: Case, configuration: str) -> list[str]:
    ours, peer = both = run_litlora(case, "litlora")[0], run_peer(case, configuration)
    speeds, peaks = (f"{one.tokens_per_second:,.0f}" for one in both), (f"{one.peak_gib:.2f}" for one in both)
    return [case.name, *speeds, f"{ours.tokens_per_second / peer.tokens_per_second:.2f}", *peaks]


def model_config(kind: str, device: str) -> dict[str, Any]:
    sizes, settings = MODELS[kind]["cpu" if device == "cpu" else "gpu"]
    return dict(zip(_SIZES, sizes, strict=True)) | settings


def _rows_of_kind(kind: str, shared: dict[str, object], arguments: argparse.Namespace, scratch: Path) -> Iterator[str]:
    config = model_config(kind, str(shared["accelerator"]))
    model = write_random_model(config, scratch / kind)
    data = write_rows(WORKLOADS["small"], arguments.rows, scratch / f"{kind}.jsonl", config["vocab_size"])
    options = shared | {"checkpoint_dir": model, "data.path": data}
    for size, accumulation in (map(int, batch.split("x")) for batch in arguments.batches):
        case = _batched(options, size, accumulation, max(5, arguments.rows // (size * accumulation)), scratch)
        case.job.update(_PEER_SETTINGS.get(kind, {}))
        line = row(kind, *_compared(case, f"accumulation {accumulation}"))
        print(line, file=sys.stderr)  # In case a later run fails
        yield line


def _parsed(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument("--compile", default="auto", choices=["auto", "true", "false"])
    add_write_option(parser)
    return parser.parse_args()


def families(parser: argparse.ArgumentParser) -> None:
    """Time each kind of architecture beside Transformers with PEFT, on random weights.

    Both get the same rows of about 170 tokens in the same steps, with rank 16 on every linear layer of the blocks,
    experts included. The peer runs under TRL's trainer, with a chunked loss and each step's rows sorted by length.
    """
    machine = Machine.present()
    on_cpu = machine.device == "cpu"
    parser.add_argument("--kinds", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rows", type=int, default=60 if on_cpu else 1200, help="Trained on in each run.")
    batches = ["1x4", "2x1", "12x1"] if on_cpu else ["2x1", "12x1", "12x2"]
    parser.add_argument("--batches", nargs="+", default=batches, help="Each is rows x micro-batches, such as 12x2.")
    arguments = _parsed(parser)
    lines = [f"{machine}, compile {arguments.compile}.\n", header("Kind", *_COLUMNS)]
    with tempfile.TemporaryDirectory() as folder:
        for kind in arguments.kinds:
            lines += _rows_of_kind(kind, machine.options(arguments.compile), arguments, Path(folder))
    publish(f"families {machine.device} {arguments.compile} {' '.join(arguments.kinds)}", lines, arguments.write)


def full(parser: argparse.ArgumentParser) -> None:
    """Time `litlora finetune_full` beside Transformers, training GPT-2 124M from random weights.

    Both get the same steps, float32 weights under mixed precision, fused AdamW, clipping and no dropout.
    """
    machine = Machine.present()
    machine = replace(machine, precision=machine.precision.replace("16-true", "16-mixed"))
    on_cpu = machine.device == "cpu"
    parser.add_argument("--model", default="openai-community/gpt2", help="Its config and tokenizer are used.")
    parser.add_argument("--length", type=int, default=128 if on_cpu else 1024, help="Tokens per sequence.")
    parser.add_argument("--accumulation", type=int, default=2 if on_cpu else 8)
    parser.add_argument("--steps", type=int, default=5 if on_cpu else 60, help="Steps per run.")
    arguments = _parsed(parser)
    caption = f"{arguments.model}, sequences of {arguments.length} tokens, {machine}, {arguments.steps} steps.\n"
    lines = [caption, header(*_COLUMNS)]
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "words.txt")
        words = arguments.length * 12 * arguments.accumulation * (arguments.steps + 1)
        text.write_text(" ".join(random.Random(0).choices(_WORDS, k=words)))
        options = machine.options(arguments.compile) | {"method": "full", "random_weights": True, "data.path": text}
        options |= {"checkpoint_dir": arguments.model, "train.max_seq_length": arguments.length}
        for size, accumulation in ((2, 1), (12, 1), (12, arguments.accumulation)):
            case = _batched(options, size, accumulation, arguments.steps, Path(folder))
            case.job["accumulation"] = accumulation
            lines.append(row(*_compared(case, EVERY_WEIGHT)))
    publish(f"full {machine.device} {arguments.model}", lines, arguments.write)
