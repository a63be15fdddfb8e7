"""`litlora finetune_lora`."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from typing_extensions import Unpack

from litlora.adapters.inherit import format_changes, parse_run_options
from litlora.adapters.setup import require_initial_fit, with_initial_settings
from litlora.commands.inputs import read_inputs
from litlora.data.examples import Examples
from litlora.data.prepare import TemplateState
from litlora.data.readers import write_rows
from litlora.data.sources import is_local
from litlora.errors import InputError, OptionError
from litlora.objectives import objective_of
from litlora.options.data import DataOptions, rows_by_option
from litlora.options.keywords import FinetuneKeywords
from litlora.options.parser import PathLike
from litlora.options.run import FinetuneOptions
from litlora.options.sweep import SweepOptions
from litlora.output import unfailing_output
from litlora.parallel.devices import Devices
from litlora.parallel.launch import Report
from litlora.report.console import Console
from litlora.runs import atomic
from litlora.runs.claim import Claim, claim_out_dir
from litlora.runs.folder import ROW_FILES, choose_model, note_if_outdated
from litlora.runs.foreign import publish_beside
from litlora.runs.identity import Identity
from litlora.runs.initial import copy_initial_adapter, find_earlier_start
from litlora.runs.trained_prompts import write_trained_prompts
from litlora.train.auto_rate import with_chosen_optimizer
from litlora.train.callbacks import Callback, Metric, UserFunctionFailed, UserFunctions
from litlora.train.job import Job, save_examples
from litlora.train.loggers import require_logger
from litlora.train.metrics import OF_A_STEP, OF_A_VALIDATION
from litlora.train.result import Result
from litlora.train.rewards import Rewards
from litlora.train.start import run_job


def finetune_lora(
    checkpoint_dir: PathLike | None = None,
    *,
    config: PathLike | None = None,
    callbacks: Iterable[Callback] = (),
    metrics: Iterable[Metric] | Mapping[str, Metric] = (),
    **options: Unpack[FinetuneKeywords],
) -> Result:
    """Train LoRA adapters, and return the run's figures and where its adapter is.

    Args:
        checkpoint_dir: A Hugging Face folder or a hub id. A recipe may name it instead.
        config: A YAML recipe.
        callbacks: Functions that get a `litlora.Event` after each step and each validation. It can stop the run.
        metrics: Functions that score the answers to the validation rows, as in `metric(expected, answers)`.
        **options: Those of `litlora finetune_lora --help`, which override the recipe's. A group is a dict, as in
            `train={"epochs": 2}`. `data` is also a path, or the rows themselves.
    """
    return finetune(
        *parse_run_options(checkpoint_dir, config, options, method="lora"), UserFunctions(callbacks, metrics)
    )


@unfailing_output()
def finetune(settings: FinetuneOptions, rows: object | None, functions: UserFunctions) -> Result:
    with (
        contextlib.closing(Console()) as console,
        prepared_job(settings, rows, console, functions=functions) as job,
    ):
        try:
            return run_job(job, functions.serving(console))
        except UserFunctionFailed as error:
            raise error from functions.error  # For the traceback of the user's own code


@contextlib.contextmanager
def prepared_job(
    options: FinetuneOptions,
    rows: object | None,
    report: Report,
    outside: TemplateState | None = None,
    functions: UserFunctions | None = None,
) -> Iterator[Job]:
    """All that comes before the ranks start: check the inputs, tokenise the data, and lock the run's folder."""
    given, devices = options, Devices.choose(options.accelerator, options.devices, options.num_nodes)
    functions = functions or UserFunctions()
    if devices.is_rank_zero:
        require_logger(options)
    out_dir, resume, recorded_adapter = Path(options.out_dir).expanduser().resolve(), options.resume, None
    if named := options.initial_adapter:  # Resolved once, since what an out_dir means changes when a run starts in it.
        if resume and (earlier := find_earlier_start(named, options.out_dir)):
            options = replace(options, initial_adapter=str(earlier.adapter))
            recorded_adapter = earlier.options["initial_adapter"]
        else:
            choice = choose_model(Path(named).expanduser().resolve(), to_train_on=True)
            options = replace(options, initial_adapter=str(choice.folder))
            if choice.note and devices.is_rank_zero:
                report(choice.note)
    _require_objective(options, functions)
    inputs = read_inputs(options, rows, devices, outside)
    options, data, notes = inputs.options, inputs.data, list(inputs.data.notes)
    if functions.rewards and data.stats[0].kind == "prompts":
        functions.rewards.set_data(data.stats[0], data.stats[-1])
    _require_validation(options, data.val)
    if functions.metrics:
        _require_answers(data.val)
    checkpoint = inputs.weights()
    if devices.ranks == 1 and options.wrap_policy not in ("auto", "none"):
        notes.append(f"There is only one device, so wrap_policy {options.wrap_policy} has nothing to shard.")
    if note := note_if_outdated(checkpoint.source.folder):
        notes.append(note)
    notes += format_changes(options, checkpoint, data.tokenizer)

    require_initial_fit(options, checkpoint)
    options = replace(  # So that the recipe that is saved repeats the run, from any folder
        with_chosen_optimizer(with_initial_settings(options), checkpoint, data.train),
        checkpoint_dir=checkpoint.source.name,
        data=replace(_with_absolute_paths(options.data), labels=data.labels or options.data.labels),
        access_token=None,
        resume=False,
    )
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="litlora-")))
        save_examples(folder, data)
        as_started = replace(options, initial_adapter=recorded_adapter or options.initial_adapter)
        identity = Identity.of(as_started, checkpoint, data.train, data.val, data.outside).as_chosen(given.optimizer)
        job = Job(options, checkpoint, data.tokenizer, devices, out_dir, folder, identity)
        prompts = data.traced_train.prompts
        job = replace(job, has_callbacks=bool(functions.callbacks), has_metrics=bool(functions.metrics))
        del inputs, data  # From here on the tokens are mapped from disk.
        if devices.is_rank_zero:
            try:
                claim = stack.enter_context(claim_out_dir(out_dir, identity, resume))
                job = _with_claimed_folder(job, claim, rows, prompts)
                report("\n".join([*notes, *claim.notes]))
            except InputError as refusal:  # Under a launcher, the other ranks must hear of it, or they would wait.
                job = replace(job, early_outcome=refusal)
        else:

            def prepare_again(kept: dict[str, Any]) -> Job:
                return stack.enter_context(prepared_job(given, rows, report, TemplateState(**kept), functions))

            job = replace(job, prepare_again=prepare_again)
        yield job


def _with_claimed_folder(job: Job, claim: Claim, rows: object | None, prompts: NDArray) -> Job:
    if claim.finished:
        return replace(job, early_outcome=Result.read(claim.folder))
    options = job.options
    try:
        write_trained_prompts(claim.folder, prompts)
        if options.initial_adapter:
            copy_initial_adapter(Path(options.initial_adapter), claim.folder)
        for option, given in rows_by_option(rows).items():  # So that the run's recipe has files to name.
            path = claim.folder / ROW_FILES[option]
            write_rows(given, atomic.partial_of(path))
            written: dict[str, Any] = {option: str(publish_beside(path))}
            options = replace(options, data=replace(options.data, **written))
    except OSError as error:
        raise OptionError(f"Can't write to {claim.folder}: {error.strerror}. Choose another out_dir.") from None
    return replace(job, options=options, out_dir=claim.folder, state=claim.state)


def _require_objective(options: FinetuneOptions, functions: UserFunctions) -> None:
    """Try the objective, which may be the user's own, and load its rewards."""
    objective = objective_of(options)
    try:
        names = objective.metric_names
    except Exception as error:
        raise OptionError(f"The objective's loss failed on a trial batch: {type(error).__name__}: {error}.") from error
    if taken := [name for name in names if name in (*OF_A_STEP, *OF_A_VALIDATION)]:
        raise OptionError(f"The objective has a metric named {taken[0]}, as the run's log has already. Rename it.")
    if objective.data == "prompts":
        if functions.metrics:
            raise OptionError("metrics need answers in the data. Give them as rewards, with a weight of 0.")
        functions.rewards = functions.rewards or Rewards(options.objective)


def _require_validation(options: FinetuneOptions, val: Examples | None) -> None:
    if val is None and (options.eval.patience or isinstance(options, SweepOptions)):
        needs = "eval.patience stops a run by its" if options.eval.patience else "A sweep compares its trials by their"
        raise OptionError(
            f"{needs} validation loss, but there is no validation data. "
            "Give data.val_path, or hold out rows with data.val_split_fraction."
        )
    index, count = options.eval.evaluate_example, 0 if val is None else len(val.lengths)
    if options.eval.max_new_tokens and (index if isinstance(index, int) else 0) >= count:
        raise OptionError(
            f"eval.max_new_tokens asks for an answer to validation example {index}, but there are {count} of them. "
            "Change eval.evaluate_example, or hold out more rows with data.val_split_fraction."
        )


def _require_answers(val: Examples | None) -> None:
    if val is None:
        raise OptionError(
            "metrics score the answers to the validation rows, but there are none. "
            "Give data.val_path, or hold out rows with data.val_split_fraction."
        )
    if (val.answer_starts <= 1).any():
        raise OptionError(
            "metrics score answers, but the validation data has plain text, with no prompt to answer. "
            "Say where its answers begin with data.response_marker."
        )


def _with_absolute_paths(data: DataOptions) -> DataOptions:
    """So that the run's recipe works from any folder. A hub dataset's id stays as it is."""

    def absolute(path: Any) -> Any:
        if isinstance(path, list):
            return [absolute(item) for item in path]
        return os.path.abspath(os.path.expanduser(path)) if path and is_local(path) else path

    data = replace(data, url=None)  # Its file is here by now, and an address may hold a token.
    return replace(data, **{name: absolute(getattr(data, name)) for name in ("path", "val_path", "chat_template")})
