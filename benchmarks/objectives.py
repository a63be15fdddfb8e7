"""DPO and GRPO beside TRL, on the same rows, each run in a process of its own.

    python -m benchmarks objectives FOLDER
    python -m benchmarks objectives FOLDER --cases accuracy --precision 32-true

FOLDER holds preference_alpaca.json, dolly.jsonl and gsm8k/train.jsonl. A run's time is that of all its steps, with the
reference model and the sampling, and without loading. TRL runs at several settings, and its fastest is reported.
"""

import argparse
import contextlib
import json
import multiprocessing
import random
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

import litlora
from benchmarks.peers import TARGETS
from benchmarks.tables import add_write_option, header, publish, row
from litlora.planner.hardware import GIB, native_precision
from litlora.train.memory import peak_bytes

Rows = list[dict[str, Any]]
RANK, GENERATIONS, NEW_TOKENS, HELD_OUT = 16, 8, 64, 100
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TRL_RATE = 1e-5  # What its documentation advises for DPO with adapters


def short_pairs(folder: Path) -> Rows:
    rows = json.loads((folder / "preference_alpaca.json").read_bytes())
    asked = ((f"{each['instruction']}\n\n{each['input']}".strip(), each) for each in rows)
    return [
        _pair(prompt, each["chosen"], each["rejected"]) for prompt, each in asked if each["chosen"] != each["rejected"]
    ]


def long_pairs(folder: Path) -> Rows:
    """Each has a passage of its own, and its rejected answer is another row's."""
    rows = map(json.loads, (folder / "dolly.jsonl").read_bytes().splitlines())
    rows = [each for each in rows if 900 < len(each["context"]) < 2000 and len(each["response"]) < 250]
    prompts = (f"{each['context']}\n\n{each['instruction']}" for each in rows)
    return [_pair(prompt, rows[i]["response"], rows[i - 1]["response"]) for i, prompt in enumerate(prompts)]


def questions(folder: Path) -> Rows:
    rows = map(json.loads, (folder / "gsm8k" / "train.jsonl").read_bytes().splitlines())
    return [{"prompt": [{"role": "user", "content": each["question"]}]} for each in rows]


def _pair(prompt: str, chosen: str, rejected: str) -> dict[str, Any]:
    turns = {"prompt": ("user", prompt), "chosen": ("assistant", chosen), "rejected": ("assistant", rejected)}
    return {name: [{"role": role, "content": text}] for name, (role, text) in turns.items()}


def digits(completions: list[Any], **_: Any) -> list[float]:
    """It differs within every group, so that no backward pass is skipped."""
    texts = [completion[0]["content"] for completion in completions]
    return [(1 + sum(map(str.isdigit, text))) / (1 + len(text)) for text in texts]


@dataclass(frozen=True)
class Case:
    title: str
    objective: str
    read: Callable[[Path], Rows]
    rows_per_step: int
    steps: int
    trl_settings: tuple[dict[str, Any], ...]
    held_out: int = 0


def _micro_batches(*sizes: int) -> tuple[dict[str, Any], ...]:
    return tuple({"per_device_train_batch_size": size, "learning_rate": TRL_RATE} for size in sizes)


def _rates(*rates: float) -> tuple[dict[str, Any], ...]:
    return tuple({"per_device_train_batch_size": 4, "learning_rate": rate} for rate in rates)


CASES = {
    "dpo": Case("DPO, short pairs", "dpo", short_pairs, 16, 3, _micro_batches(1, 2, 4)),
    "dpo-long": Case("DPO, long prompts", "dpo", long_pairs, 4, 2, _micro_batches(1, 2)),
    "grpo": Case("GRPO", "grpo", questions, 4, 2, _micro_batches(1, 4)),
    "accuracy": Case("DPO", "dpo", short_pairs, 16, 16, _rates(TRL_RATE, 1e-4, 5e-4), HELD_OUT),
}


class Outcome(NamedTuple):
    seconds: float
    peak_gib: float
    figures: dict[str, float]  # On the held-out pairs


def run_litlora(case: Case, model: str, train: Rows, held_out: Rows, out_dir: str, **options: Any) -> Outcome:
    sampling = {"rewards": [digits], "num_generations": GENERATIONS, "max_new_tokens": NEW_TOKENS}
    result = litlora.finetune_lora(
        model,
        data={"path": train} | ({"val_path": held_out} if held_out else {"val_split_fraction": 0}),
        objective={"name": case.objective} | (sampling if case.objective == "grpo" else {}),
        train={"global_batch_size": case.rows_per_step},
        eval={"samples": 0, "initial_validation": False, "interval": case.steps},
        lora_r=RANK,
        out_dir=out_dir,
        **options,
    )
    figures = result.validations[-1].metrics | {"loss": result.val_loss} if held_out else {}
    return Outcome(result.train_seconds, result.ranks[0].peak_gib, figures)


def run_trl(
    case: Case, model: str, train: Rows, held_out: Rows, out_dir: str, precision: str, **settings: Any
) -> Outcome:
    import trl
    from datasets import Dataset
    from peft import LoraConfig

    per_step, more = case.rows_per_step, {}
    if case.objective == "grpo":
        per_step, more = per_step * GENERATIONS, {"reward_funcs": [digits]}
        settings |= {"num_generations": GENERATIONS, "max_completion_length": NEW_TOKENS}
    arguments = getattr(trl, f"{case.objective.upper()}Config")(
        out_dir,
        gradient_accumulation_steps=per_step // settings["per_device_train_batch_size"],
        per_device_eval_batch_size=settings["per_device_train_batch_size"],
        max_steps=case.steps,
        model_init_kwargs={"dtype": "bfloat16" if precision == "bf16-true" else "float32"},
        bf16=precision == "bf16-true",
        use_cpu=DEVICE.type == "cpu",
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        **settings,
    )
    adapters = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=TARGETS, task_type="CAUSAL_LM")
    splits = {"train_dataset": train, "eval_dataset": held_out}
    more |= {name: Dataset.from_list(rows) for name, rows in splits.items() if rows}
    trainer = getattr(trl, f"{case.objective.upper()}Trainer")(model, args=arguments, peft_config=adapters, **more)
    began = time.perf_counter()
    trainer.train()
    seconds, peak, figures = time.perf_counter() - began, peak_bytes(DEVICE) / GIB, {}
    if held_out:
        found = trainer.evaluate() | trainer.state.log_history[-1]
        names = {"loss": "loss", "accuracy": "rewards/accuracies", "margin": "rewards/margins"}
        figures = {ours: found[f"eval_{theirs}"] for ours, theirs in names.items()}
    return Outcome(seconds, peak, figures)


def _run(run: Callable[..., Outcome], case: Case, model: str, folder: Path, settings: dict[str, Any]) -> Outcome:
    rows = case.read(folder)
    random.Random(0).shuffle(rows)
    train, held_out = rows[case.held_out :][: case.steps * case.rows_per_step], rows[: case.held_out]
    with tempfile.TemporaryDirectory() as out_dir, contextlib.redirect_stdout(sys.stderr):
        outcome = run(case, model, train, held_out, out_dir, **settings)
    print(case.title, run.__name__, settings, outcome, file=sys.stderr)
    return outcome


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["dpo", "dpo-long", "grpo"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    default = "bf16-true" if native_precision(DEVICE) == "bf16-true" else "32-true"
    parser.add_argument("--precision", choices=["bf16-true", "32-true"], default=default)
    add_write_option(parser)
    args = parser.parse_args()

    def measure(run: Callable[..., Outcome], case: Case, settings: dict[str, Any]) -> Outcome:
        settings = settings | {"precision": args.precision}
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(_run, run, case, args.model, args.folder, settings).result()

    speeds = []
    for case in map(CASES.__getitem__, args.cases):
        ours = measure(run_litlora, case, {})
        peers = [measure(run_trl, case, each) for each in case.trl_settings]
        if case.held_out:
            names = ["litlora", *(f"TRL at {each['learning_rate']:g}" for each in case.trl_settings)]
            lines = [
                row(name, *(f"{each.figures[figure]:.2f}" for figure in peers[0].figures), f"{each.seconds:.0f} s")
                for name, each in zip(names, [ours, *peers], strict=True)
            ]
            publish("accuracy", [header("Held out", "Loss", "Accuracy", "Margin", "Training"), *lines], args.write)
            continue
        theirs = min(peers, key=lambda each: each.seconds)
        cells = [f"{each.seconds / case.steps:.1f} s, {each.peak_gib:.1f} GiB" for each in (ours, theirs)]
        speeds.append(
            row(f"{case.title}, {case.rows_per_step} a step", *cells, f"{theirs.seconds / ours.seconds:.1f}x")
        )
    if speeds:
        titles = header(f"A step and peak memory, {args.precision}", "litlora", "TRL", "Speed")
        publish(f"objectives {DEVICE.type} {args.precision}", [titles, *speeds], args.write)
