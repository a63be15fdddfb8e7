"""The exceptions that litlora raises. Each message names the cause and the remedy."""

import math


class LitLoRAError(Exception):
    """Base of every error that litlora explains itself."""


class InputError(LitLoRAError, ValueError):
    """Something the user gave us can't be used. The command line exits with status 2."""


class OptionError(InputError):
    """An option is unknown, out of range, or asks for hardware that isn't there."""


class DataError(InputError):
    """The training data or its chat template can't be used."""


class CheckpointError(InputError):
    """A model or adapter is missing, damaged or of a kind that we don't implement."""


class TrainingError(LitLoRAError, RuntimeError):
    """A run that had started could not go on. The command line exits with status 1."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped a run, which saved first. No `except Exception` swallows it, as none swallows Ctrl-C."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message, signal)
        self.message, self.signal = message, signal

    def __str__(self) -> str:
        return self.message


def require_range(name: str, value: float | None, lowest: float, below: float = math.inf) -> None:
    if value is not None and not lowest <= value < below:
        upper = "" if below == math.inf else f" and below {below}"
        raise OptionError(f"{name} is {value}, but must be at least {lowest}{upper}.")


def require_positive(name: str, value: float | None) -> None:
    if value is not None and not 0 < value < math.inf:
        raise OptionError(f"{name} is {value}, but must be above 0.")
