"""Running one tool on one case in a process of its own, and reading its figures."""

import csv
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

import litlora
from litlora.commands.inputs import read_inputs
from litlora.data.batches import global_batches
from litlora.model.config import Dtypes
from litlora.options.parser import parse_options
from litlora.parallel.devices import Devices
from litlora.planner.hardware import GIB, native_precision


@dataclass(frozen=True)
class Machine:
    device: str
    precision: str

    @classmethod
    def present(cls, precision: str | None = None) -> "Machine":
        device = Devices.choose("auto", "auto").type
        return cls(device, precision or native_precision(torch.device(device)))

    @property
    def hardware(self) -> str:
        if self.device == "cpu":
            return f"{torch.get_num_threads()} cores of an {torch.cpu.get_capabilities()['cpu_name']}"
        return torch.cuda.get_device_name() if self.device == "cuda" else "Apple MPS"

    def options(self, compile: str) -> dict[str, object]:
        """Those that all timed runs share."""
        shared = {"accelerator": self.device, "precision": self.precision, "compile": compile}
        return shared | {"data.val_split_fraction": 0}

    def __str__(self) -> str:
        return f"{self.hardware}, {self.precision}, torch {torch.__version__}, litlora {litlora.__version__}"


@dataclass(frozen=True)
class Case:
    name: str
    options: dict[str, object]
    warmup: int
    scratch: Path

    @cached_property
    def job(self) -> dict[str, Any]:
        """What a peer is given: the very tokens and steps of our own run."""
        options, _ = parse_options(None, None, self.options)
        inputs = read_inputs(options, None)
        examples, config = inputs.data.train, inputs.checkpoint.config
        tokens, labels = examples.tokens, np.where(examples.trained, examples.tokens, -100)
        described = config, config.blocks[0], *config.attentions[:1]
        spans = [
            map(examples.span, global_batch.examples)
            for global_batch in global_batches(examples, options.train, options.seed)
        ]
        return {
            "model": str(inputs.checkpoint.source.folder),
            "shape": {name: value for part in described for name, value in vars(part).items() if type(value) is int}
            | {"layers": config.layers},
            "device": options.accelerator,
            "dtype": str(Dtypes.of(options.precision).weights).removeprefix("torch."),
            "rank": options.lora_r,
            "warmup": self.warmup,
            "out_dir": str(self.scratch / "peer"),
            "steps": [[{"input_ids": tokens[s].tolist(), "labels": labels[s].tolist()} for s in one] for one in spans],
        }

    @property
    def timed_rows(self) -> list[dict[str, list[int]]]:
        return [row for global_batch in self.job["steps"][self.warmup :] for row in global_batch]

    @property
    def tokens(self) -> int:
        return sum(len(row["input_ids"]) for row in self.timed_rows)

    @property
    def flops_per_token(self) -> float:
        """Of the frozen matmuls forward and backward, with no token shared, and the head only for targets."""
        shape = self.job["shape"]
        block = 2 * (shape["heads"] + shape["kv_heads"]) * shape["head_size"] + 3 * shape["mlp_width"]
        trained = sum(label >= 0 for row in self.timed_rows for label in row["labels"]) / self.tokens
        return 4 * shape["width"] * (shape["layers"] * block + trained * shape["vocab_size"])


@dataclass(frozen=True)
class Timing:
    tool: str
    tokens_per_second: float
    peak_gib: float
    first_step_seconds: float  # From the command
    total_seconds: float  # From the command to the saved adapter


def _clocked(*arguments: object) -> tuple[float, float]:
    began, first_step = time.perf_counter(), np.nan
    with subprocess.Popen([sys.executable, "-m", *map(str, arguments)], stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(line, end="", file=sys.stderr)
            if "step 1/" in line:
                first_step = time.perf_counter() - began
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return first_step, time.perf_counter() - began


def run_litlora(case: Case, tool: str, **more: object) -> tuple[Timing, float, dict[str, Any]]:
    """Also returns the seconds per micro-batch, and the run's summary."""
    out_dir = Path(tempfile.mkdtemp(dir=case.scratch))
    options = case.options | more | {"out_dir": out_dir, "train.log_interval": case.warmup}
    command = f"finetune_{options.get('method', 'lora')}"
    clock = _clocked("litlora", command, *(f"--{name}={value}" for name, value in options.items()))
    tokens, accumulation, seconds = timed_part(out_dir, case.warmup)
    summary = json.loads((out_dir / "summary.json").read_text())
    peak = max(rank["peak_gib"] for rank in summary["ranks"])
    return Timing(tool, tokens / seconds, peak, *clock), seconds / accumulation, summary


def timed_part(out_dir: Path, warmup: int) -> tuple[float, ...]:
    """Tokens, micro-batches and seconds of a finished run, from its first log line after the warm-up to its last."""
    rows = csv.DictReader((out_dir / "logs/csv/version_0/metrics.csv").read_text().splitlines())
    first, *_, last = (row for row in rows if row["train_seconds"] and int(row["step"]) >= warmup)
    return tuple(float(last[key]) - float(first[key]) for key in ("tokens", "iter", "train_seconds"))


def _peer(case: Case, job: dict[str, Any], configuration: str) -> tuple[dict[str, Any], tuple[float, float]]:
    job_path, out = case.scratch / "job.json", case.scratch / "peer.json"
    job_path.write_text(json.dumps(job))
    clock = _clocked("benchmarks.peers", job_path, configuration, out)
    return json.loads(out.read_text()), clock


def run_peer(case: Case, configuration: str) -> Timing:
    result, clock = _peer(case, case.job, configuration)
    return Timing(configuration, case.tokens / result["seconds"], result["peak_bytes"] / GIB, *clock)


def attention_of_peer(case: Case, configuration: str) -> str:
    """From a run of its own on rows cut short, because profiling takes time and memory that would count against it."""
    cut = [[{key: ids[-len(ids) // 8 :] for key, ids in row.items()} for row in rows] for rows in case.job["steps"][:2]]
    return _peer(case, case.job | {"steps": cut, "warmup": 1, "probe": True}, configuration)[0]["attention"]
