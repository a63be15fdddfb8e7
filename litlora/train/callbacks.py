"""A user's callbacks, metrics and rewards.

They run in the caller's process, where rank 0 sends them what they need. So they may be lambdas or closures of a
notebook, what they record is there afterwards, and they run once however many ranks there are.
"""

import inspect
import numbers
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from litlora.errors import OptionError, TrainingError
from litlora.options.objective import name_of
from litlora.parallel.fabric import Ranks
from litlora.parallel.launch import Report, Request
from litlora.parallel.watchdog import heartbeat
from litlora.train.metrics import Metrics
from litlora.train.rewards import Rewarded, RewardFailed, Rewards, ToReward

_HEARTBEAT_SECONDS = 0.5


@dataclass
class Event:
    """What a callback is called with, after each optimizer step and after each validation."""

    kind: Literal["step", "validation"]
    step: int
    steps: int  # Of the whole run
    loss: float
    logs: dict[str, float]  # The event's row of metrics.csv
    stopped: bool = field(default=False, init=False, repr=False)

    def stop(self) -> None:
        """End the run before its next step. It saves its adapter as usual, and can be resumed."""
        self.stopped = True


Callback = Callable[[Event], object]
Metric = Callable[..., float | Mapping[str, float]]  # Of (expected, answers), and `prompts` if it has that parameter


@dataclass(frozen=True)
class _Notify(Request):
    event: Event


@dataclass(frozen=True)
class _Score(Request):
    prompts: list[str]
    expected: list[str]
    answers: list[str]


@dataclass(frozen=True)
class _Failure:
    message: str


class UserFunctions:
    """The caller's side. It stands in front of `report`, and answers the ranks' requests."""

    def __init__(
        self, callbacks: Iterable[Callback] = (), metrics: Iterable[Metric] | Mapping[str, Metric] = ()
    ) -> None:
        self.callbacks = _functions("callbacks", callbacks)
        functions = _functions("metrics", metrics.values() if isinstance(metrics, Mapping) else metrics)
        names = list(map(str, metrics)) if isinstance(metrics, Mapping) else list(map(name_of, functions))
        if len(set(names)) < len(names) or "<lambda>" in names:
            raise OptionError('Each metric needs a name of its own. Give them as metrics={"name": function}.')
        self.metrics = dict(zip(names, functions, strict=True))
        self.rewards: Rewards | None = None
        self.error: BaseException | None = None

    def serving(self, report: Report) -> Report:
        def answer_or_report(message: object) -> object:
            if isinstance(message, _Notify):
                return self._notify(message.event)
            if isinstance(message, ToReward):
                return self._reward(message)
            return self._score(message) if isinstance(message, _Score) else report(message)

        return answer_or_report

    def _notify(self, event: Event) -> bool | _Failure:
        for callback in self.callbacks:
            try:
                callback(event)
            except Exception as error:
                return self._failure(f"The callback {name_of(callback)}", error)
        return event.stopped

    def _score(self, texts: _Score) -> dict[str, float] | _Failure:
        scores: dict[str, float] = {}
        for name, metric in self.metrics.items():
            try:
                more = {"prompts": list(texts.prompts)} if _takes_prompts(metric) else {}
                scores |= _scores(name, metric(list(texts.expected), list(texts.answers), **more))
            except Exception as error:
                return self._failure(f"The metric {name}", error)
        return scores

    def _reward(self, request: ToReward) -> Rewarded | _Failure:
        assert self.rewards is not None
        try:
            return self.rewards(request)
        except RewardFailed as failure:
            self.error = failure.__cause__
            return _Failure(str(failure))

    def _failure(self, subject: str, error: Exception) -> _Failure:
        self.error = error
        return _Failure(f"{subject} failed with {type(error).__name__}: {str(error).rstrip('.')}.")


class UserFunctionFailed(TrainingError):
    """Raised on every rank, between steps, so that the run can still be saved."""


class Callbacks:
    """A rank's side. Every rank makes the same calls, and gets the same answers."""

    def __init__(self, has_callbacks: bool, has_metrics: bool, metrics: Metrics, ranks: Ranks, report: Report) -> None:
        self._has_callbacks, self.has_metrics = has_callbacks, has_metrics
        self._metrics, self._ranks, self._report = metrics, ranks, report
        self.stopped = False

    def notify(self, kind: Literal["step", "validation"]) -> None:
        """Tell the callbacks of the step or validation that was logged last."""
        if not self._has_callbacks:
            return
        metrics = self._metrics
        with metrics.paused():  # This also fetches the step's loss from the device.
            row = metrics.history[-1]
            event = Event(kind, metrics.step, metrics.steps, row["loss" if kind == "step" else "val_loss"], dict(row))
            self.stopped |= self._ask(_Notify(event))
        if self.stopped and not metrics.step:
            raise TrainingError("A callback stopped the run before its first step, so nothing was trained.")

    def score(self, prompts: list[str], expected: list[str], answers: list[str]) -> dict[str, float]:
        return self._ask(_Score(prompts, expected, answers))

    def reward(self, request: ToReward) -> Rewarded:
        return self._ask(request)

    def _ask(self, request: Request) -> Any:
        reply = self._ranks.gather(self._wait_for(request) if self._ranks.index == 0 else None)[0]
        if isinstance(reply, _Failure):
            raise UserFunctionFailed(reply.message)
        return reply

    def _wait_for(self, request: Request) -> object:
        """A function may take as long as it likes, as one that asks a judge does. That is not a hung rank."""
        answered = threading.Event()

        def keep_alive() -> None:
            while not answered.wait(_HEARTBEAT_SECONDS):
                heartbeat()

        threading.Thread(target=keep_alive, daemon=True).start()
        try:
            return self._report(request)
        finally:
            answered.set()


def _functions(option: str, given: Any) -> list[Any]:
    if given is None:
        return []
    functions = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    takes, count = ("an event", 1) if option == "callbacks" else ("the expected and the generated answers", 2)
    for function in functions:
        if not callable(function) or isinstance(function, type) or not _accepts(function, count):
            raise OptionError(f"{option} is a list of functions that take {takes}, but it holds {function!r:.60}.")
        if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):  # A call would run nothing.
            raise OptionError(f"{name_of(function)} in {option} is async or a generator. Give an ordinary function.")
    return functions


def _accepts(function: Any, count: int) -> bool:
    more = {"prompts": None} if count == 2 and _takes_prompts(function) else {}
    try:  # A decorator may supply arguments itself.
        inspect.signature(function, follow_wrapped=False).bind(*[None] * count, **more)
    except (TypeError, ValueError) as error:
        return isinstance(error, ValueError)
    return True


def _takes_prompts(metric: Metric) -> bool:
    try:
        return "prompts" in inspect.signature(metric).parameters
    except ValueError:  # Some built-in functions have no signature.
        return False


def _scores(name: str, result: Any) -> dict[str, float]:
    named = {f"{name}_{key}": value for key, value in result.items()} if isinstance(result, Mapping) else {name: result}
    scores = {}
    for key, value in named.items():
        value = value.item() if getattr(value, "shape", None) == () else value
        # A bool comes from a function that was written for one answer, and has compared the two lists.
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(
                f"it gets two lists of texts and must return a number, or a dict of them, not {value!r:.60}"
            )
        scores[key] = float(value)
    return scores
