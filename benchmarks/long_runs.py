"""What a long run depends on: a steady pace, cheap checkpoints, and resuming after a kill."""

import argparse
import json
import random
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch._dynamo.utils import counters

from benchmarks.stepping import prepared, report
from benchmarks.tables import header, row
from litlora.commands.finetune_lora import prepared_job
from litlora.options.parser import parse_options
from litlora.parallel.fabric import Ranks
from litlora.planner.hardware import used_bytes
from litlora.report.console import Position
from litlora.runs.folder import step_folder
from litlora.train.checkpointer import Checkpointer, write_model_files
from litlora.train.divergence import DivergenceDetector
from litlora.train.metrics import Metrics, Stopwatch
from litlora.train.setup import set_up
from litlora.train.start import run
from tests import tiny
from tests.kills import MOMENTS, kill_once, outcome_of
from tests.processes import complete

_PARTS = 10
_SHAPE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "max_position_embeddings": 1024}
_SAVES = 3
_HICCUP_SECONDS = 0.002
ONE = (1, {})
SHARDED = (2, {"wrap_policy": "block"})
# Ranks as a launcher starts them, and with `devices` as we do. Then the kill may also hit the calling process.
MIXED = [ONE, SHARDED, (2, {"wrap_policy": "none"}), (2, {"wrap_policy": "frozen_linear"}), (1, {"devices": 2})]
# Name, layouts, share of the kills, and the difference allowed.
SERIES = [("1 rank", [ONE], 0.55, 0.0), ("2 sharded ranks", [SHARDED], 0.15, 0.0), ("changing", MIXED, 0.3, 1e-4)]
_STEPS_PER_KILL = 4


def _write_varied_rows(path: Path, count: int) -> Path:
    """Of 20 to 1,000 tokens, most of them short."""
    rng = random.Random(0)
    lengths = [min(970, 1 + int(rng.lognormvariate(4, 1))) for _ in range(count)]
    rows = ({"prompt": str(n), "completion": "".join(rng.choices("abc ", k=k)) + "."} for n, k in enumerate(lengths))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def flatness(parser: argparse.ArgumentParser) -> None:
    """Show whether memory, time per token and the number of compiled graphs stay flat over rows of varied lengths."""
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
            "data": _write_varied_rows(folder / "train.jsonl", 5 * arguments.steps),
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
    print(f"Graphs compiled by the end of step 1: {graphs[1]:.0f}\n")
    print(header("Steps", "Median ms per step", "Median µs per token", "Most MiB", "Graphs"))
    for part in np.array_split(np.arange(arguments.steps), _PARTS):
        print(
            f"| {part[0] + 1} to {part[-1] + 1} | {1e3 * np.median(seconds[part]):.1f} | "
            f"{1e6 * np.median(seconds[part] / tokens[part]):.1f} | {memory[part + 1].max():.0f} | "
            f"{graphs[part[-1] + 1]:.0f} |"
        )


def _saving_row(model: str, lora_r: int) -> str:
    with prepared({"checkpoint_dir": model, "lora_r": lora_r, "compile": False}) as job:
        trainer = set_up(job, Ranks(job.devices), report)
        ranks, divergence, timings = trainer.ranks, DivergenceDetector(2, False), []
        metrics = Metrics(
            ranks.fabric, trainer.objective, _SAVES, None, [], Stopwatch(), divergence, job.name_rows, report
        )
        write_model = partial(write_model_files, trainer.model, job.checkpoint, job.tokenizer, job.options)
        checkpointer = Checkpointer(
            job.out_dir, job.options, job.identity, trainer.optimizer, write_model, ranks, metrics, report
        )
        for metrics.step in range(1, _SAVES + 1):
            began, folder, held_up = time.perf_counter(), step_folder(job.out_dir, metrics.step), 0.0
            checkpointer.save()
            resumed = last = time.perf_counter()
            while not folder.exists():  # Like training, this needs Python's lock again and again.
                gap, last = time.perf_counter() - last, time.perf_counter()
                held_up += gap if gap > _HICCUP_SECONDS else 0
            timings.append((resumed - began, held_up, last - resumed))
            checkpointer.wait()
        size = sum(path.stat().st_size for path in folder.rglob("*"))
        trained = sum(parameter.numel() for parameter in trainer.model.parameters() if parameter.requires_grad)
    stall, held_up, writing = map(statistics.median, zip(*timings, strict=True))
    seconds = f"{stall:.2f} s | {held_up:.2f} s | {writing:.2f} s"
    return f"| {trained:,} | {size / 1e6:.0f} MB | {seconds} | {(stall + held_up) / 600:.3%} |"


def saving(parser: argparse.ArgumentParser) -> None:
    """Measure how long a checkpoint stalls training, and what its writing then takes from the training thread."""
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lora_r", type=int, nargs="+", default=[16, 136])  # The second is an 8B model's at 16.
    arguments = parser.parse_args()
    print(header("Trained values", "Checkpoint", "Stall", "Held up while writing", "Writing", "Of 10 minutes"))
    for lora_r in arguments.lora_r:
        print(_saving_row(arguments.model, lora_r), flush=True)


def kills(parser: argparse.ArgumentParser) -> None:
    """Kill a tiny run with SIGKILL a hundred times, and hold its result to that of a run which went through."""
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        inputs = {
            "checkpoint_dir": tiny.write_checkpoint(folder / "model"),
            "data.path": tiny.write_rows(folder / "train.jsonl", 100),
        }
        print(header("Layout", "Kills", "With half a checkpoint on disk", "Steps", "Largest difference in the adapter"))
        for name, layouts, share, tolerance in SERIES:
            count = round(share * arguments.kills)
            steps = 10 + _STEPS_PER_KILL * count
            options = inputs | {"accelerator": "cpu", "precision": "32-true", "lora_dropout": 0.1, "lora_r": 4}
            options |= {"train.max_steps": steps, "train.global_batch_size": 4, "train.keep_checkpoints": 2}
            ranks, settings = layouts[0]
            complete(options | settings, whole := folder / f"{name} whole", ranks)
            torn = 0
            for _ in range(count):
                its_ranks, its_settings = rng.choice(layouts)
                torn += kill_once(options | its_settings, folder / name, its_ranks, rng.choice(MOMENTS), rng)
            complete(options | settings | {"resume": True}, folder / name, ranks)

            outcome, expected = outcome_of(folder / name), outcome_of(whole)
            difference = max((outcome[0][key] - tensor).abs().max().item() for key, tensor in expected[0].items())
            print(row(name, count, torn, steps, f"{difference:.1g}"), flush=True)
            torch.testing.assert_close(outcome, expected, atol=tolerance, rtol=0)
