"""Time `litlora finetune_full` beside Transformers, training GPT-2 124M from random weights.

    python -m benchmarks.full_training

Both get the same updates, float32 weights under mixed precision, fused AdamW, clipping and no dropout.
"""

import argparse
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.peers import EVERY_WEIGHT
from benchmarks.runners import Case, run_litlora, run_peer
from benchmarks.speed import publish
from litlora.parallel.devices import Devices
from litlora.planner.abilities import native_precision

_WORDS = ("the", "river", "runs", "north", "past", "a", "stone", "and", "old", "mill")  # One token each for GPT-2


def table(shared: dict[str, object], accumulation: int, warmup: int, scratch: Path) -> Iterator[str]:
    yield "| Sequences a pass | Passes an update | Tool | tok/s | Over Transformers | Peak GiB |"
    yield "|---" * 6 + "|"
    for size, passes in ((2, 1), (12, 1), (12, accumulation)):
        batch = {"train.global_batch_size": size * passes, "train.micro_batch_size": size}
        case = Case(f"{size} x {passes}", shared | batch, warmup, scratch)
        case.job["passes"] = passes
        ours, peer = run_litlora(case, "litlora")[0], run_peer(case, EVERY_WEIGHT)
        for timing in (ours, peer):
            speed = timing.tokens_per_second
            ratio = speed / peer.tokens_per_second
            yield f"| {size} | {passes} | {timing.tool} | {speed:,.0f} | {ratio:.2f} | {timing.peak_gib:.2f} |"


def main() -> None:
    device = Devices.choose("auto", "auto").type
    on_cpu = device == "cpu"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="openai-community/gpt2", help="Its config and tokenizer are used.")
    parser.add_argument("--length", type=int, default=128 if on_cpu else 1024, help="Tokens per sequence.")
    parser.add_argument("--accumulation", type=int, default=2 if on_cpu else 8)
    parser.add_argument("--steps", type=int, default=5 if on_cpu else 60, help="Updates per run.")
    parser.add_argument("--compile", default="auto", choices=["auto", "true", "false"])
    parser.add_argument("--write", type=Path, metavar="PAGE", help="Put the table into this Markdown file.")
    arguments = parser.parse_args()

    precision = native_precision(torch.device(device)).replace("16-true", "16-mixed")
    cpu = f"{torch.get_num_threads()} cores of an {torch.cpu.get_capabilities()['cpu_name']}"
    hardware = torch.cuda.get_device_name() if device == "cuda" else cpu if on_cpu else "Apple MPS"
    setting = f"{hardware}, {precision}, torch {torch.__version__}, {arguments.steps} updates"
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "words.txt")
        words = arguments.length * 12 * arguments.accumulation * (arguments.steps + 1)
        text.write_text(" ".join(random.Random(0).choices(_WORDS, k=words)))
        shared = {
            "method": "full",
            "checkpoint_dir": arguments.model,
            "random_weights": True,
            "accelerator": device,
            "precision": precision,
            "compile": arguments.compile,
            "data.path": text,
            "data.val_split_fraction": 0,
            "train.max_seq_length": arguments.length,
            "train.max_steps": arguments.steps,
        }
        lines = [f"{arguments.model}, sequences of {arguments.length} tokens, {setting}.\n"]
        lines += table(shared, arguments.accumulation, max(2, arguments.steps // 4), Path(folder))
        publish(f"full {device} {arguments.model}", lines, arguments.write)


if __name__ == "__main__":
    main()
