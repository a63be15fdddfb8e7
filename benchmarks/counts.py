"""Count graph captures, kernels, bytes, host time and peak memory on a pretend H100, beside their targets.

    python -m benchmarks counts
    python -m benchmarks counts block "peak 1b" --layers 2

It needs a CUDA build of torch, and no GPU. Nothing is computed, so the figures are counts and not measurements of a
card. Host time is this process's CPU time, without a driver's share.
"""

import argparse
import contextlib
import gc
import statistics
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

import litlora
from benchmarks import dry
from benchmarks.checkpoints import CONFIGS, write_random_adapter, write_zero_model
from benchmarks.stepping import first_batches, report, started, step
from benchmarks.tables import add_write_option, header, publish, row
from benchmarks.workloads import WORKLOADS, Workload, write_rows
from litlora.checkpoint.folder import Checkpoint
from litlora.data.batches import GlobalBatch
from litlora.generation.engine import Request
from litlora.model.config import Dtypes, LoRAConfig
from litlora.model.fast_paths import Case, FastPaths
from litlora.options.inference import SamplingOptions
from litlora.planner.hardware import GIB
from litlora.train.trainer import Trainer

STEPS = 1000  # Of every run that is planned, which is what `compile auto` decides by
USUAL = Workload(16)
UNSLOTH_GIB = {"1b": {"small": 4.5, "short": 11.1, "long": 10.8}, "8b": {"small": 22.3, "short": 46.5, "long": 45.5}}
_PEAK_STEPS = 25  # As many as Unsloth's peaks were measured over, on an H200
_PROMPT = list(range(100, 160))
Found = tuple[str, bool]  # The figures, and whether they meet the target


@dataclass(frozen=True)
class Bench:
    scratch: Path
    layers: int | None
    meter: dry.Meter = field(default_factory=dry.Meter)

    def model(self, size: str, layers: int | None = None) -> Path:
        config = CONFIGS[size] | {"num_hidden_layers": layers or self.layers or CONFIGS[size]["num_hidden_layers"]}
        folder = self.scratch / f"{size}-{config['num_hidden_layers']}"
        return folder if folder.exists() else write_zero_model(config, folder)

    @contextlib.contextmanager
    def run(
        self, size: str, workload: Workload, *, epoch: int = 100, layers: int | None = None, ranks: int = 1, **more: Any
    ) -> Iterator[Trainer]:
        """With default options but for `more`, on data for `epoch` steps."""
        data = write_rows(workload, epoch, self.scratch / "rows.jsonl")
        options = {"checkpoint_dir": self.model(size, layers), "data.path": data, "accelerator": "cuda"}
        options |= {"train.global_batch_size": workload.rows, "train.max_steps": STEPS}
        options |= {"optimizer.name": "spectral", "optimizer.lr": 0.01}  # Weights of zero give no automatic rate.
        if self.layers:  # `auto` would find so little work not worth it.
            options["compile"] = True
        with started(options | more, ranks) as trainer:
            yield trainer

    def per_token(self, generate: Callable[[int], object]) -> Counter:
        """The difference between two lengths leaves out the prompt, and whatever is captured or checked once."""
        generate(8)
        fewer, more = (self.meter.of(generate, tokens) for tokens in (8, 16))
        return Counter({name: count / 8 for name, count in (more - fewer).items()})

    def per_generated_token(self, folder: Path, **options: Any) -> Counter:
        with litlora.load(folder, accelerator="cuda", **options) as llm:
            return self.per_token(partial(llm.generate, " ".join(map(str, _PROMPT))))


def captures(bench: Bench, workload: Workload) -> Found:
    """A graph that a start-up check made and dropped is counted apart, as it does not depend on the lengths."""
    before, packed, real = bench.meter.read()["captures"], 0, 0
    with bench.run("1b", workload, epoch=STEPS) as trainer:
        gc.collect()
        checked = bench.meter.read()["captures"] - before - len(bench.meter.graphs)
        for global_batch in first_batches(trainer, STEPS):
            for micro_batch in step(trainer, global_batch):
                tokens = micro_batch.batch.tokens  # Filler is token 0, which no row has among its inputs.
                packed, real = packed + len(tokens), real + int(tokens.count_nonzero())
    count, filler = bench.meter.read()["captures"] - before - checked, packed / real - 1
    return f"{count}, with {filler:.1%} filler (and {checked} in start-up checks)", 0 < count <= 12 and filler < 0.06


def check_seconds(bench: Bench) -> Found:
    """Compiling is left out: the run goes on with the code that its check compiled. Run this twice for a warm cache."""
    lora = LoRAConfig(frozenset({"query", "key", "value", "projection", "gate", "up", "down"}), rank=16)
    model = Checkpoint.open(str(bench.model("8b"))).empty_model(lora, Dtypes.of("bf16-true"), None)
    case, began = Case.on(torch.device("cuda"), model), time.process_time()
    graphed = FastPaths(case).check_on_demand("cuda_graphs", cast_adapters=True)
    seconds = time.process_time() - began
    return f"{seconds:.1f} s", graphed and seconds < 2


def block_kernels(bench: Bench) -> Found:
    """What a fourth block adds to three, since the first and the last do less than the others."""

    def kernels(layers: int) -> int:
        with bench.run("8b", USUAL, layers=layers, compile=True, cuda_graphs=False) as trainer:
            micro_batch = trainer.micro_batches(first_batches(trainer, 1)[0])[0]
            trainer.accumulate(micro_batch)
            return bench.meter.of(trainer.accumulate, micro_batch)["kernels"]

    count = kernels(4) - kernels(3)
    return str(count), count <= 55


def graphed(bench: Bench, matmul: str) -> Found:
    with bench.run("8b", USUAL, matmul=matmul) as trainer:
        micro_batches = [
            one for global_batch in first_batches(trainer, 10) for one in trainer.micro_batches(global_batch)
        ]
        count = sum(bench.meter.of(trainer.accumulate, one)["replays"] > 0 for one in micro_batches)
    return f"{count} of {len(micro_batches)} micro-batches graphed", count == len(micro_batches)


@cache
def _host_seconds(bench: Bench, policy: str) -> float:
    """Of a micro-batch on the first of two ranks."""
    graphs = {"cuda_graphs": False} if policy == "none" else {}
    with bench.run("8b", USUAL, ranks=2, wrap_policy=policy, **graphs) as trainer:
        seconds = []
        for global_batch in first_batches(trainer, 12):
            for micro_batch in trainer.micro_batches(global_batch):
                began = time.process_time()
                trainer.accumulate(micro_batch)
                seconds.append(time.process_time() - began)
            trainer.optimizer.step(global_batch.trained_tokens, 1e-4)
    return statistics.median(seconds[2:])


def sharded(bench: Bench, policy: str, most: float) -> Found:
    own, unsharded = _host_seconds(bench, policy), _host_seconds(bench, "none")
    return f"{own / unsharded:.2f}x ({1e3 * own:.0f} ms over {1e3 * unsharded:.0f})", own <= most * unsharded


def optimizer_step(bench: Bench, size: str) -> Found:
    with bench.run(size, USUAL, compile=False, cuda_graphs=False) as trainer, bench.meter.counting_bytes():
        found = bench.meter.of(trainer.optimizer.step, 1, 1e-4)
    return f"{found['kernels']:,} kernels, {found['bytes'] / GIB:.1f} GiB", found["kernels"] <= 1000


def _launches(token: Counter) -> Found:
    how = "graphed" if token["replays"] else "eager"
    return f"{token['kernels']:,.0f}, {how}", token["kernels"] <= 650 and how == "graphed"


def token_launches(bench: Bench) -> Found:
    """With an adapter, as a run leaves it."""
    adapter = write_random_adapter(bench.model("8b"), bench.scratch / "adapter")
    return _launches(bench.per_generated_token(adapter))


def _samples(trainer: Trainer, tokens: int) -> None:
    trainer.generate(
        [Request(_PROMPT, SamplingOptions(max_new_tokens=tokens))] * trainer.inputs.options.eval.samples, report
    )


def sample_launches(bench: Bench) -> Found:
    with bench.run("8b", USUAL) as trainer:
        return _launches(bench.per_token(partial(_samples, trainer)))


def nf4_bytes(bench: Bench) -> Found:
    with bench.meter.counting_bytes():
        nf4, bf16 = (bench.per_generated_token(bench.model("8b"), quantize=q)["bytes"] for q in ("nf4", "none"))
    return f"{nf4 / bf16:.2f}x ({nf4 / GIB:.1f} GiB over {bf16 / GIB:.1f})", nf4 <= 0.4 * bf16


def peak(bench: Bench, size: str, workload: str, compile: bool = True) -> Found:
    """From loading through the samples, the steps and a validation."""
    with bench.run(size, WORKLOADS[workload], compile=compile) as trainer:
        inputs = trainer.inputs
        _samples(trainer, 4)
        for global_batch in first_batches(trainer, _PEAK_STEPS):
            step(trainer, global_batch)
        trainer.evaluate(inputs.val, GlobalBatch.of(inputs.val, range(inputs.val.row_count)))
        gib, predicted = torch.cuda.max_memory_allocated() / GIB, trainer.plan.predicted_peak_gib
        reserved = torch.cuda.max_memory_reserved() / GIB
    return f"{gib:.2f} (predicted {predicted:.2f}, reserved {reserved:.2f})", gib < UNSLOTH_GIB[size][workload]


_CAPTURES, _FEW_CAPTURES = "Graph captures in 1,000 steps of varied lengths, 1B, 16 rows", "12, with under 6% filler"
# By name: what is counted, its target, and how.
ROWS: dict[str, tuple[str, str, Callable[[Bench], Found]]] = {
    "checks": ("Host time of the start-up checks of 8B, with a warm cache", "2 s", check_seconds),
    "captures plain": (_CAPTURES, _FEW_CAPTURES, partial(captures, workload=USUAL)),
    "captures prefix": (
        "The same behind a shared prefix of 30 tokens",
        _FEW_CAPTURES,
        partial(captures, workload=Workload(16, shared=30)),
    ),
    **{
        f"optimizer {size}": (
            f"Kernels and bytes of the optimizer's step, {size.upper()}",
            "1,000",
            partial(optimizer_step, size=size),
        )
        for size in ("1b", "8b")
    },
    "block": ("Kernels of a compiled block, forward and backward", "55", block_kernels),
    **{
        f"graphed {matmul}": (f"8B, 16 rows, `{matmul}`", "graphed", partial(graphed, matmul=matmul))
        for matmul in ("exact", "int8")
    },
    **{
        f"sharded {policy}": (
            f"Host time of an 8B micro-batch under `{policy}`, over an unsharded one without graphs",
            f"{most}x",
            partial(sharded, policy=policy, most=most),
        )
        for policy, most in (("block", 1.5), ("frozen_linear", 2.5))
    },
    "token generate": ("Launches for a generated token of 8B, with an adapter", "650, graphed", token_launches),
    "token samples": ("The same in the report's samples", "650, graphed", sample_launches),
    "bytes": ("Bytes moved for a generated token of 8B in NF4, over bf16's", "0.4x", nf4_bytes),
    **{
        f"peak {size} {name}": (
            f"Peak GiB, {size.upper()} `{name}`, compiled",
            f"under Unsloth's {gib}",
            partial(peak, size=size, workload=name),
        )
        for size, peaks in UNSLOTH_GIB.items()
        for name, gib in peaks.items()
    },
    "peak uncompiled": (
        "Peak GiB, 1B `small`, not compiled",
        "",
        partial(peak, size="1b", workload="small", compile=False),
    ),
}


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("rows", nargs="*", default=[""], help=f"The beginnings of any of these: {', '.join(ROWS)}.")
    parser.add_argument("--layers", type=int, help="Cut the models to so many blocks, to try the command quickly.")
    add_write_option(parser)
    arguments = parser.parse_args()
    if unknown := [given for given in arguments.rows if not any(name.startswith(given) for name in ROWS)]:
        parser.error(f"No row begins with {unknown[0]!r}. There are: {', '.join(ROWS)}.")
    if torch.version.cuda is None:
        parser.error(f"The pretend GPU needs a CUDA build of torch, and this is {torch.__version__}.")
    dry.restart_on_it()

    cut = f", with models cut to {arguments.layers} blocks" if arguments.layers else ""
    card = torch.cuda.get_device_name().removeprefix("Pretend ")
    lines = [f"Counted on a pretend {card}{cut}, not measured on a GPU. Torch {torch.__version__}.\n"]
    lines.append(header("", "Counted", "Target", "Met"))
    failed = False
    with tempfile.TemporaryDirectory() as scratch, dry.checks_passing():
        bench = Bench(Path(scratch), arguments.layers)
        for what, target, count in (ROWS[name] for name in ROWS if name.startswith(tuple(arguments.rows))):
            try:
                with bench.meter.following_graphs():
                    figures, met = count(bench)
            except Exception as error:
                traceback.print_exc()
                figures, met, failed = f"failed with {type(error).__name__}", False, True
            lines.append(row(what, figures, target, "" if bench.layers or not target else "yes" if met else "no"))
            print(lines[-1], file=sys.stderr, flush=True)
    publish("counts", lines, arguments.write)
    sys.exit(failed)
