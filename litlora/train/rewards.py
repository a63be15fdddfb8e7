"""Loading and calling reward functions, with TRL's signature. They run in the caller's process, as callbacks do."""

import asyncio
import copy
import functools
import importlib.util
import inspect
import math
import numbers
import statistics
import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from litlora.data.objective_rows import RewardRow
from litlora.data.stats import DataStats, first_rows
from litlora.errors import DataError, OptionError
from litlora.objectives.rewards import BUILT_IN, last_number
from litlora.options.objective import FROM_PYTHON, ObjectiveOptions
from litlora.parallel.launch import Request

_ARE_TEXTS = " As in TRL, completions are lists of messages only if `prompt` is one in the data."
_USAGE = f"Give {', '.join(BUILT_IN)} or FILE.py:NAME"


@dataclass(frozen=True)
class ToReward(Request):
    """Each list has an item for each sample, and those of one prompt are next to each other."""

    split: str
    rows: list[int]
    completions: list[str]
    completion_ids: list[list[int]]
    replies: list[str]  # The completions without their reasoning, for the built-in rewards
    group_size: int
    step: int  # How many are done
    steps: int
    epoch: int


@dataclass(frozen=True)
class Rewarded:
    totals: NDArray  # NaN where every function returned None
    figures: dict[str, float]
    extras: dict[str, list[str]]  # What the functions gave to `log_extra`


class RewardFailed(Exception):
    """Its message names the reward and the row."""


class Rewards:
    def __init__(self, options: ObjectiveOptions) -> None:
        """This runs the files that the options name, if the user is known to have named them."""
        if not options.rewards:
            raise OptionError(f"The objective {options.name} needs --objective.rewards. {_USAGE}.")
        self._named, self._weights = options.rewards, options.reward_weights or [1.0] * len(options.rewards)
        load = functools.cache(_load_file)
        self._functions = [_function(options, place, load) for place in range(len(self._named))]
        names = [reward.rpartition(":")[2].strip("<>") for reward in self._named]  # mlflow refuses `<lambda>`.
        self._names = [name if names.count(name) == 1 else f"{name}_{i + 1}" for i, name in enumerate(names)]
        self._stats: dict[str, DataStats] = {}
        self._columns: dict[str, None] = {}

    def set_data(self, train: DataStats, val: DataStats) -> None:
        """Refuse now what would otherwise fail at the first step."""
        self._stats = {"train": train, "val": val}
        for stats in (train, val):
            for number, row in stats.for_rewards.items():
                self._columns |= dict.fromkeys(row.fields)
                if (lacks := self._lacking(row)) is not None:
                    raise DataError(
                        f"Row {number} of {stats.name} has no {lacks}. Put it in `answer`, or name its field with "
                        "--data.response_field."
                    )
        given = self._arguments(ToReward("train", [], [], [], [], 0, 0, 0, 0), slice(0))
        for name, function in zip(self._names, self._functions, strict=True):
            try:
                if function is not None:
                    inspect.signature(function).bind(**_accepted(function, given))
            except TypeError as error:
                raise OptionError(
                    f"The reward {name} can't be called: {error}. It gets `prompts`, `completions`, `completion_ids` "
                    f"and the data's fields {list(self._columns)!r:.300}, each as a list and by keyword."
                ) from None

    def _lacking(self, row: RewardRow) -> str | None:
        if "exact_match" in self._named and not row.expected.strip():
            return "expected answer, which the reward exact_match compares with"
        if "final_number" in self._named and last_number(row.expected) is None:
            return "expected answer with a number in it, which the reward final_number compares with"
        return None

    def __call__(self, request: ToReward) -> Rewarded:
        logged, extras = defaultdict(list), {}
        loggers = {
            "log_metric": lambda name, value: logged[f"rewards/{name}"].append(float(value)),
            "log_extra": lambda name, values: extras.update({str(name): list(map(str, values))}),
        }
        table = np.array([self._scores(place, request, loggers) for place in range(len(self._names))])
        applies = ~np.isnan(table)
        if not applies.any() and request.split == "train" and not request.step:
            raise RewardFailed(f"Every reward returned None for {self._place(request, slice(None))}. Return numbers.")
        totals = np.where(applies.any(0), np.nansum(table * np.array(self._weights)[:, None], 0), math.nan)
        each = {f"rewards/{name}": row for name, row in zip(self._names, table, strict=True) if len(table) > 1}
        given = {name: row[~np.isnan(row)] for name, row in ({"reward": totals} | each).items()}
        return Rewarded(
            totals, {name: statistics.fmean(row) for name, row in {**logged, **given}.items() if len(row)}, extras
        )

    def _scores(self, place: int, request: ToReward, loggers: Mapping[str, Any]) -> list[float]:
        if (function := self._functions[place]) is None:
            rows, score = self._stats[request.split].for_rewards, BUILT_IN[self._named[place]]
            return [float(score(text, rows[n].expected)) for text, n in zip(request.replies, request.rows, strict=True)]
        subject, count = f"The reward {self._names[place]}", len(request.rows)
        try:
            values = self._call(function, self._arguments(request, slice(None)) | dict(loggers))
        except Exception as error:
            are_texts = isinstance(self._stats[request.split].for_rewards[request.rows[0]].prompt, str)
            hint = _ARE_TEXTS * (are_texts and "string indices" in str(error))
            where = self._place(request, self._failing_group(function, request))
            raise RewardFailed(
                f"{subject} failed on {where}, with {type(error).__name__}: {str(error).rstrip('.')}.{hint}"
            ) from error
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != count:
            raise RewardFailed(
                f"{subject} returned {values!r:.60} for {self._place(request, slice(None))}. It must return a list "
                f"of {count} numbers, one for each completion."
            )
        values = [value.item() if getattr(value, "shape", None) == () else value for value in values]
        for index, value in enumerate(values):
            if value is not None and not (isinstance(value, numbers.Real) and math.isfinite(value)):
                where = self._place(request, slice(index, index + 1))
                raise RewardFailed(f"{subject} returned {value!r:.60} for {where}, which is not a finite number.")
        return [math.nan if value is None else float(value) for value in values]

    def _failing_group(self, function: Callable[..., Any], request: ToReward) -> slice:
        """A function gets a whole step at once, so only calling it again tells which row it can't take."""
        for start in range(0, len(request.rows), request.group_size):
            try:
                self._call(function, self._arguments(request, group := slice(start, start + request.group_size)))
            except Exception:
                return group
        return slice(None)

    def _place(self, request: ToReward, part: slice) -> str:
        return f"{first_rows(sorted(set(request.rows[part])))} of {self._stats[request.split].name}"

    def _arguments(self, request: ToReward, part: slice) -> dict[str, Any]:
        # Copies, so that a function which edits them changes no later step.
        rows = [copy.deepcopy(self._stats[request.split].for_rewards[number]) for number in request.rows[part]]
        completions = [
            [{"role": "assistant", "content": text}] if isinstance(row.prompt, list) else text
            for row, text in zip(rows, request.completions[part], strict=True)
        ]
        columns = (name for name in self._columns if name != "prompt")
        return {name: [row.fields.get(name) for row in rows] for name in columns} | {
            "prompts": [row.prompt for row in rows],
            "completions": completions,
            "completion_ids": list(map(list, request.completion_ids[part])),
            "trainer_state": SimpleNamespace(global_step=request.step, max_steps=request.steps, epoch=request.epoch),
            **dict.fromkeys(("log_metric", "log_extra"), lambda name, value: None),
        }

    def _call(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        result = function(**_accepted(function, arguments))
        return self._await(result) if inspect.isawaitable(result) else result

    def _await(self, result: Awaitable[Any]) -> Any:
        """On a thread, since a notebook's own loop is running. A client may be bound to the loop, so it is kept."""
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(_event_loop().run_until_complete, result).result()


_event_loop = functools.cache(asyncio.new_event_loop)


def _accepted(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """A function without `**kwargs` gets only what it names."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return arguments
    return {name: value for name, value in arguments.items() if name in parameters}


def with_absolute_files(rewards: Sequence[str]) -> list[str]:
    """So that a run's recipe names them from any folder."""
    return [f"{_file_of(each)}:{each.rpartition(':')[2]}" if _file_of(each) else each for each in rewards]


def _file_of(reward: str) -> Path | None:
    file = reward.rpartition(":")[0]
    return Path(file).expanduser().absolute() if file.lower().endswith(".py") else None


def _function(options: ObjectiveOptions, place: int, load: Callable[[Path], ModuleType]) -> Callable[..., Any] | None:
    """None for a built-in reward."""
    reward = (options.rewards or [])[place]
    if place in options.code.rewards or reward in BUILT_IN:
        return options.code.rewards.get(place)
    name = reward.rpartition(":")[2]
    if reward.startswith(FROM_PYTHON):
        raise OptionError(
            f"The reward {name} was given from Python, and a recipe keeps only its name. Give objective.rewards again."
        )
    if (file := _file_of(reward)) is None:
        raise OptionError(f"objective.rewards has {reward!r:.100}. {_USAGE}.")
    if options.code.foreign_recipe:
        raise OptionError(
            f"{options.code.foreign_recipe} names the reward {reward!r:.200}, but no code is run for a recipe that is "
            "downloaded or is part of a checkpoint. If you trust it, name it yourself with --objective.rewards."
        )
    if not callable(function := getattr(load(file), name, None)):
        raise OptionError(f"{file} has no function {name!r:.60}. Correct the name in objective.rewards.")
    return function


def _load_file(file: Path) -> ModuleType:
    if not file.is_file():
        raise OptionError(f"objective.rewards names {file}, which does not exist. Correct the path.")
    spec = importlib.util.spec_from_file_location(f"litlora_rewards_{file.stem}", file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(file.parent) not in sys.path:  # For the files beside it
        sys.path.append(str(file.parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise OptionError(f"Running {file} failed with {type(error).__name__}: {error}. Correct that file.") from error
    return module
