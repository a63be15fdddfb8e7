"""Show whether memory, time per token and the number of compiled graphs stay flat over a long run of varied lengths.

python -m benchmarks.flatness [--steps 2000] [--compile true] [--accelerator cpu]
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch._dynamo.utils import counters

from litlora.commands.finetune_lora import prepared_job
from litlora.options.parsing import parse_options
from litlora.planner.hardware import used_bytes
from litlora.train.console import Position
from litlora.train.run import run
from tests import tiny

_PARTS = 10
_SHAPE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "max_position_embeddings": 1024}


def write_rows(path: Path, count: int) -> Path:
    """Of 20 to 1,000 tokens, most of them short."""
    rng = random.Random(0)
    lengths = [min(970, 1 + int(rng.lognormvariate(4, 1))) for _ in range(count)]
    rows = ({"prompt": str(n), "completion": "".join(rng.choices("abc ", k=k)) + "."} for n, k in enumerate(lengths))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--compile", default="true")
    parser.add_argument("--accelerator", default="cpu")
    arguments = parser.parse_args()
    device, samples = torch.device(arguments.accelerator), []
    clock = time.thread_time if device.type == "cpu" else time.perf_counter  # Other programs don't move the first.
    torch.set_num_threads(1)

    def sample(event: object) -> None:
        if isinstance(event, Position):
            samples.append((clock(), used_bytes(device) / 2**20, counters["stats"]["unique_graphs"]))

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        options = {
            "data": write_rows(folder / "train.jsonl", 5 * arguments.steps),
            "train": {"max_steps": arguments.steps, "global_batch_size": 4, "log_interval": 1, "save_interval": 100},
            "out_dir": folder / "run",
            "compile": arguments.compile,
            "accelerator": arguments.accelerator,
            "precision": "32-true" if device.type == "cpu" else None,
        }
        settings, _ = parse_options(tiny.write_checkpoint(folder / "model", **_SHAPE), None, options)
        with prepared_job(settings, None, lambda line: None) as job:
            run(job, sample)
        metrics = np.genfromtxt(folder / "run/logs/csv/version_0/metrics.csv", delimiter=",", names=True)

    times, memory, graphs = np.array(samples).T
    seconds, tokens = np.diff(times), np.diff(metrics["tokens"][~np.isnan(metrics["loss"])], prepend=0)
    print(f"Graphs compiled by the end of update 1: {graphs[1]:.0f}\n")
    print("| Updates | Median ms per update | Median µs per token | Most MiB | Graphs |\n|---|---|---|---|---|")
    for part in np.array_split(np.arange(arguments.steps), _PARTS):
        print(
            f"| {part[0] + 1} to {part[-1] + 1} | {1e3 * np.median(seconds[part]):.1f} | "
            f"{1e6 * np.median(seconds[part] / tokens[part]):.1f} | {memory[part + 1].max():.0f} | "
            f"{graphs[part[-1] + 1]:.0f} |"
        )


if __name__ == "__main__":
    main()
