"""A run's progress in a notebook: one output that changes in place, where a terminal gets a line a second."""

import sys
import time

from tqdm import tqdm

from litlora.report.page import render_progress

_REDRAW_SECONDS = 0.25  # Jupyter drops output that comes too fast.


def in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(shell, "kernel", None) is not None


class LiveDisplay:
    def __init__(self) -> None:
        from IPython.display import DisplayHandle

        self._handle, self._drawn = DisplayHandle(), 0.0
        self._bars: dict[str, tuple[int, int, str]] = {}
        self._starts: dict[str, tuple[int, float]] = {}
        self._status = ""

    def move(self, label: str, done: int, total: int, stays: bool) -> None:
        first, began = self._starts.setdefault(label, (done, time.monotonic()))
        text = f"{done / max(total, 1):.0%}"
        if first < done < total:
            text += f", {tqdm.format_interval((time.monotonic() - began) * (total - done) / (done - first))} left"
        self._bars[label] = (done, total, text)
        if done >= total and not stays:
            del self._bars[label], self._starts[label]
        self._draw(now=done >= total)

    def say(self, status: str) -> None:
        self._status = status
        self._draw()

    def close(self) -> None:
        if self._drawn:
            self._draw(now=True)

    def _draw(self, now: bool = False) -> None:
        if now or time.monotonic() - self._drawn >= _REDRAW_SECONDS:
            bundle = {"text/html": render_progress(self._bars, self._status), "text/plain": self._status}
            (self._handle.update if self._drawn else self._handle.display)(bundle, raw=True)
            self._drawn = time.monotonic()
