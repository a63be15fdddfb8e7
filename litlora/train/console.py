"""Showing a run's events in the caller's terminal or notebook."""

import sys
from dataclasses import dataclass

from tqdm import tqdm


@dataclass(frozen=True)
class Position:
    step: int
    steps: int


class Console:
    """Prints lines. Where someone is watching, positions move a bar with the time left."""

    def __init__(self) -> None:
        self._bar: tqdm | None = None

    def __call__(self, event: str | Position) -> None:
        if isinstance(event, str):
            with tqdm.external_write_mode():
                print(event, flush=True)
            return
        if self._bar is None:
            watched = sys.stdout.isatty() or "ipykernel" in sys.modules
            self._bar = tqdm(total=event.steps, unit="step", leave=False, file=sys.stdout, disable=not watched)
        self._bar.update(event.step - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
