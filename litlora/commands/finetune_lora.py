"""`litlora finetune_lora`."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from litlora.commands.inputs import read_inputs
from litlora.data.examples import Examples
from litlora.data.python_rows import write_rows
from litlora.errors import OptionError
from litlora.options.data import DataOptions
from litlora.options.parsing import PathLike, parse_options
from litlora.options.run import FinetuneOptions
from litlora.parallel.devices import Devices, release_memory
from litlora.parallel.launch import Report, launch
from litlora.train.console import Console
from litlora.train.job import Job
from litlora.train.result import Result
from litlora.train.run import run
from litlora.train.saving import claim_out_dir


def finetune_lora(checkpoint_dir: PathLike | None = None, *, config: PathLike | None = None, **options: Any) -> Result:
    """Train LoRA adapters, and return the run's figures and where its adapter is.

    Args:
        checkpoint_dir: A Hugging Face folder or a hub id. A recipe may name it instead.
        config: A YAML recipe.
        **options: Those of `litlora finetune_lora --help`, which beat the recipe's. A group is a dict, as in
            `train={"epochs": 2}`. `data` is also a path, or the rows themselves.
    """
    settings, rows = parse_options(checkpoint_dir, config, options)
    with contextlib.closing(Console()) as console, prepared_job(settings, rows, console) as job:
        if job.devices.count == 1 or job.devices.launcher:
            try:
                return run(job, console)
            finally:
                release_memory()
        release_memory()
        return launch(run, job, job.devices.count, job.devices.type, console)


@contextlib.contextmanager
def prepared_job(options: FinetuneOptions, rows: object | None, report: Report) -> Iterator[Job]:
    devices = Devices.choose(options.accelerator, options.devices, options.num_nodes)
    inputs = read_inputs(options, rows, devices)
    data, notes = inputs.data, list(inputs.data.notes)
    _require_sample(options, data.val)
    checkpoint = inputs.weights()
    if devices.ranks == 1 and options.wrap_policy not in ("auto", "none"):
        notes.append(f"One device holds the whole model, so wrap_policy {options.wrap_policy} has nothing to shard.")

    out_dir = wanted = Path(options.out_dir).expanduser().resolve()
    options = replace(options, checkpoint_dir=checkpoint.source.name, data=_anchored(options.data), access_token=None)
    if devices.leads:
        out_dir = claim_out_dir(wanted)
        if out_dir != wanted:
            notes.append(f"{wanted} holds a run already, so this one goes to {out_dir}")
        if rows is not None:  # So that the run's recipe has a file to name.
            write_rows(rows, out_dir / "data.jsonl")
            options = replace(options, data=replace(options.data, path=str(out_dir / "data.jsonl")))
        report("\n".join(notes))

    with tempfile.TemporaryDirectory(prefix="litlora-") as folder:
        data.train.save(Path(folder, "train"))
        if data.val is not None:
            data.val.save(Path(folder, "val"))
        job = Job(options, checkpoint, data.tokenizer, devices, out_dir, Path(folder))
        del inputs, data  # From here on the tokens are mapped from disk.
        yield job


def _require_sample(options: FinetuneOptions, val: Examples | None) -> None:
    index, count = options.eval.evaluate_example, 0 if val is None else len(val.lengths)
    if options.eval.max_new_tokens and (index if isinstance(index, int) else 0) >= count:
        raise OptionError(
            f"eval.max_new_tokens asks for an answer to validation example {index}, but there are {count} of them. "
            "Change eval.evaluate_example, or hold out more rows with data.val_split_fraction."
        )


def _anchored(data: DataOptions) -> DataOptions:
    """With absolute paths, so that the run's recipe works from any folder. A hub dataset's id stays as it is."""

    def anchor(path: Any) -> Any:
        if isinstance(path, list):
            return [anchor(item) for item in path]
        return os.path.abspath(path) if path and os.path.exists(path) else path

    return replace(data, **{name: anchor(getattr(data, name)) for name in ("path", "val_path", "chat_template")})
