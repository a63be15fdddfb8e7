"""Time each kind of architecture beside Transformers with PEFT, on random weights.

    python -m benchmarks.families [--kinds parallel window experts]

Both get the same rows of about 170 tokens in the same updates, with rank 16 on every linear layer of the blocks,
experts included. The peer runs under TRL's trainer, with a chunked loss and each update's rows sorted by length.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.peers import TARGETS
from benchmarks.runners import Case, run_litlora, run_peer
from benchmarks.speed import publish
from litlora.parallel.devices import Devices
from litlora.planner.abilities import native_precision

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_NEOX = {"model_type": "gpt_neox"}
_GEMMA = {"model_type": "gemma3_text", "num_key_value_heads": 1}
_QWEN = {"model_type": "qwen3_moe", "num_key_value_heads": 4, "norm_topk_prob": True, "router_aux_loss_coef": 0.0}
_FEW_EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
# On a GPU these are Pythia 1.4B, Gemma 3 1B with a window that rows outgrow, and four blocks of Qwen3 30B-A3B.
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
}
BATCHES = ((2, 1), (12, 1), (12, 2))  # Rows in a pass, and passes in an update
_NEOX_TARGETS = ["query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"]


def table_rows(kind: str, shared: dict[str, object], rows: int, scratch: Path) -> Iterator[str]:
    sizes, settings = MODELS[kind]["cpu" if shared["accelerator"] == "cpu" else "gpu"]
    config = dict(zip(_SIZES, sizes, strict=True)) | settings | {"eos_token_id": 0}
    model = workloads.write_random_model(config, scratch / kind)
    data = workloads.write_rows("small", rows, scratch / f"{kind}.jsonl", config["vocab_size"])
    for size, passes in BATCHES:
        steps = max(5, rows // (size * passes))
        batch = {"train.global_batch_size": size * passes, "train.micro_batch_size": size, "train.max_steps": steps}
        case = Case(kind, shared | batch | {"checkpoint_dir": model, "data.path": data}, max(2, steps // 4), scratch)
        case.job["targets"] = _NEOX_TARGETS if kind == "parallel" else TARGETS
        ours, peer = run_litlora(case, "litlora")[0], run_peer(case, f"accumulation {passes}")
        yield (
            f"| {kind} | {size} x {passes} | {ours.tokens_per_second:,.0f} | {peer.tokens_per_second:,.0f} | "
            f"{ours.tokens_per_second / peer.tokens_per_second:.2f} | {ours.peak_gib:.2f} | {peer.peak_gib:.2f} |"
        )


def main() -> None:
    device = Devices.choose("auto", "auto").type
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kinds", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rows", type=int, default=60 if device == "cpu" else 1200, help="Trained on in each run.")
    parser.add_argument("--compile", default="auto", choices=["auto", "true", "false"])
    parser.add_argument("--write", type=Path, metavar="PAGE", help="Put the table into this Markdown file.")
    arguments = parser.parse_args()

    precision = native_precision(torch.device(device))
    shared = {"accelerator": device, "precision": precision, "compile": arguments.compile, "data.val_split_fraction": 0}
    cpu = f"{torch.get_num_threads()} cores of an {torch.cpu.get_capabilities()['cpu_name']}"
    hardware = torch.cuda.get_device_name() if device == "cuda" else cpu if device == "cpu" else "Apple MPS"
    lines = [
        f"{hardware}, {precision}, torch {torch.__version__}, compile {arguments.compile}.\n",
        "| Kind | Rows x passes | litlora, tok/s | Transformers, tok/s | Ratio | litlora, GiB | Transformers, GiB |",
        "|---" * 7 + "|",
    ]
    with tempfile.TemporaryDirectory() as folder:
        for kind in arguments.kinds:
            lines += table_rows(kind, shared, arguments.rows, Path(folder))
    publish(f"families {device} {arguments.compile} {' '.join(arguments.kinds)}", lines, arguments.write)


if __name__ == "__main__":
    main()
