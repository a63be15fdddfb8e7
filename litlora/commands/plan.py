"""`litlora plan`."""

import contextlib
import sys
from dataclasses import asdict, replace
from json import dumps
from typing import get_args

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from typing_extensions import Unpack

from litlora.adapters.inherit import parse_run_options
from litlora.commands.inputs import open_model, read_data, with_objective_defaults
from litlora.errors import OptionError
from litlora.model.fast_paths import Case, FastPaths
from litlora.model.gpt import GPT
from litlora.options.keywords import FinetuneKeywords
from litlora.options.parser import PathLike
from litlora.options.run import FinetuneOptions, Precision, WrapPolicy
from litlora.parallel.devices import Devices, present_devices, require_usable_gpus
from litlora.planner.cards import NETWORK, Card, named_card, usual_card
from litlora.planner.describe import describe_duration, describe_plan, describe_sharding, usual_policy
from litlora.planner.hardware import GIB, Hardware, named_fast_paths, native_precision, require_precision
from litlora.planner.inputs import PlanInputs
from litlora.planner.plan import Plan
from litlora.planner.planner import Planner
from litlora.planner.speeds import measure_device

_ASSUMED_TOKENS = 2048
_ASSUMED_SPEEDS = "Times are for a typical device of this kind."


def plan(
    checkpoint_dir: PathLike | None = None,
    *,
    config: PathLike | None = None,
    gpu: str | None = None,
    json: bool = False,
    **options: Unpack[FinetuneKeywords],
) -> Plan:
    """Print and return the plan of a run with the same arguments. No weights are read or downloaded.

    Args:
        gpu: Plan for this card's memory, speed and link, such as `rtx4090`, in place of this machine's.
        json: Print the plan as `summary.json` holds it, in place of the tables.
    """
    settings, rows = parse_run_options(checkpoint_dir, config, options)
    card = None if gpu is None else named_card(str(gpu))
    if card and settings.accelerator not in ("auto", "cuda"):
        raise OptionError(f"gpu is {gpu}, but accelerator is {settings.accelerator}. Remove one of them.")
    devices = Devices.wanted("cuda" if card else settings.accelerator, settings.devices, settings.num_nodes)
    inputs, note = _plan_inputs(settings, rows)
    notes = sys.stderr if json else sys.stdout
    print(note, file=notes)
    precision, hardware, note = _on_card(inputs, devices, card) if card else _hardware(inputs, devices)
    print(note, file=notes)
    if settings.accelerator == "auto" and devices.type == "cpu":
        print("This plan is for the CPU. For a GPU, add --gpu NAME, such as rtx4090 or h100.", file=notes)
    planner = inputs.fitting_planner(precision, hardware)
    chosen = planner.plan()
    if json:
        print(dumps(asdict(chosen)))
        return chosen
    console = Console(markup=False, highlight=False, width=100)
    console.print(describe_plan(chosen, inputs, devices), soft_wrap=True)
    console.print("", _memory_table(chosen))
    if devices.ranks > 1:
        console.print("", _policy_table(planner), "")
        console.print("Traffic is what each device receives from the others in one optimizer step.")
    console.print("Times are estimates, without loading, compiling, validating and saving.")
    return chosen


def _plan_inputs(options: FinetuneOptions, rows: object | None) -> tuple[PlanInputs, str]:
    checkpoint = open_model(options)
    has_data = rows is not None or options.data.path is not None
    if has_data and (checkpoint.source.folder / "tokenizer.json").exists():
        data = read_data(options, checkpoint, rows)
        note = f"The data has {data.train.row_count:,} rows to train on, of up to {data.train.lengths.max():,} tokens."
        return PlanInputs(with_objective_defaults(options, data), checkpoint, data.train, data.val), note
    length = options.train.max_seq_length or min(_ASSUMED_TOKENS, checkpoint.config.context)
    lacking = "The model has no tokenizer.json" if has_data else "No data was given"
    note = f"{lacking}, so this is for examples of {length:,} tokens (--train.max_seq_length)."
    return PlanInputs.assuming(options, checkpoint, length), note


def _hardware(inputs: PlanInputs, devices: Devices) -> tuple[Precision, Hardware, str]:
    """This machine's, unless the options describe a larger one. With a note of where its speeds come from."""
    options, device, limit = inputs.options, torch.device(devices.type), inputs.options.memory_limit
    present = devices.type == "cpu" or present_devices()[devices.type] > 0
    precision = options.precision or (native_precision(device) if present else "bf16-true")
    model = inputs.empty_model(precision)
    if present:
        fast_paths = FastPaths(Case.on(device, model), say=lambda line: print(line, file=sys.stderr))
        hardware = Hardware.present(device, devices, fast_paths, limit)
        if limit is None or limit * GIB <= hardware.limit_bytes:
            require_precision(precision, device)
            fast_paths.require(named_fast_paths(options))
            return precision, *_with_own_speeds(inputs, model, hardware, devices)
    if limit is None:
        require_usable_gpus()
        raise OptionError(
            f"This machine has no {devices.type} device. Name a card with --gpu, or give its GiB with --memory_limit."
        )
    FastPaths.assumed(model, devices.type).require(named_fast_paths(options))
    hardware, card = Hardware.described(devices, model, limit * GIB), usual_card(limit * GIB)
    return precision, hardware, _card_note(card, devices) if devices.type == "cuda" else _ASSUMED_SPEEDS


def _with_own_speeds(inputs: PlanInputs, model: GPT, hardware: Hardware, devices: Devices) -> tuple[Hardware, str]:
    """One rank's. The link can't be measured without starting the others."""
    if not inputs.is_worth_measuring(model, devices.type):
        return hardware, _ASSUMED_SPEEDS
    assumed, threads = hardware.speeds_for(model.dtypes.weights), torch.get_num_threads()
    if devices.type == "cuda":
        with contextlib.suppress(OptionError):
            assumed = named_card(torch.cuda.get_device_name()).speeds(model.dtypes.weights, devices.nodes)
    torch.set_num_threads(max(1, threads // devices.count))
    try:
        speeds = measure_device(model, torch.device(devices.type), assumed)
    finally:
        torch.set_num_threads(threads)
    link = f" A link of {speeds.network / 1e9:.3g} GB/s is assumed, which a run measures." * (devices.ranks > 1)
    return replace(hardware, speeds=speeds), f"This device was measured at {speeds.flops / 1e12:.3g} TFLOP/s.{link}"


def _on_card(inputs: PlanInputs, devices: Devices, card: Card) -> tuple[Precision, Hardware, str]:
    """A `memory_limit` takes the place of the card's own memory, so that it can stand in for a similar one."""
    options, has_bfloat16 = inputs.options, card.capability >= (8, 0)
    precision = options.precision or ("bf16-true" if has_bfloat16 else "16-mixed")
    if precision.startswith("bf16") and not has_bfloat16:
        raise OptionError(
            f"precision is {precision}, but {card.name} has no bfloat16. Use 16-mixed, or leave it unset."
        )
    model = inputs.empty_model(precision)
    fast_paths = FastPaths(Case(model, torch.device("cuda"), card.capability, device_present=False))
    fast_paths.require(named_fast_paths(options))
    limit = card.usable_bytes if options.memory_limit is None else options.memory_limit * GIB
    speeds = card.speeds(model.dtypes.weights, devices.nodes)
    hardware = replace(Hardware.described(devices, model, limit), fast_paths=fast_paths.used, speeds=speeds)
    return precision, hardware, _card_note(card, devices)


def _card_note(card: Card, devices: Devices) -> str:
    link = f", with {card.link}" * (devices.count > 1) + f", and {NETWORK} between machines" * (devices.nodes > 1)
    return f"Times are for the {card.name} (--gpu){link}."


def _memory_table(chosen: Plan) -> Table:
    table, memory = (
        _table("Memory of the fullest stage" if chosen.stages else "Memory per device", "GiB"),
        chosen.memory,
    )
    trained = "Adapters" if memory.weights_gib else "Weights"
    rows = {
        "Frozen weights": memory.weights_gib,
        f"{trained}, gradients and optimizer state": memory.adapters_and_optimizer_gib,
        "Activations": memory.activations_gib,
        "Buffers and overhead": memory.buffers_gib,
        "Predicted peak": chosen.predicted_peak_gib,
        "Available (--memory_limit)": chosen.memory_limit_gib,
        "Offloaded to the CPU": chosen.host_gib,
    }
    for name, gib in rows.items():
        if gib:
            table.add_row(name, f"{gib:.2f}")
    return table


def _policy_table(planner: Planner) -> Table:
    """The plan that each wrap policy would get."""
    headings = ("Frozen\nGiB", "Peak\nGiB", "Micro-batch\ntokens", "Checkpointed\nlayers", "Traffic\nGiB")
    table = _table("--wrap_policy", *headings, "Estimated\ntime")
    for policy in get_args(WrapPolicy):
        try:
            replace(planner.workload.options, wrap_policy=policy)
            named = planner.under(policy)
        except OptionError:  # It needs frozen weights, which full fine-tuning lacks, or more layers.
            continue
        if not named.fits():
            table.add_row(f"{policy} (does not fit)", "", f"{named.needed_gib():.2f}")
            continue
        other = named.plan()
        table.add_row(
            describe_sharding(other, planner.hardware.ranks),
            f"{other.memory.weights_gib:.2f}",
            f"{other.predicted_peak_gib:.2f}",
            f"{other.micro_batch_tokens:,}",
            str(usual_policy(other).recomputed_blocks),
            f"{other.exchanged_gib_per_update:.2f}",
            describe_duration(other.estimated_seconds),
        )
    return table


def _table(first: str, *figures: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    for heading in figures:
        table.add_column(heading, justify="right")
    return table
