"""Turning Ctrl-C and its like into a request, which a run answers once it has saved."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

from litlora.errors import Interrupted

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class StopRequest:
    """Inside this context the first signal is only noted. Ctrl-C after that interrupts at once.

    A second SIGTERM doesn't, because a scheduler and a launcher may each send one.
    """

    def __init__(self, on_request: Callable[[], None] = lambda: None) -> None:
        self.signal = 0
        self._on_request = on_request
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():  # No other thread may set handlers.
            for number in _STOP_SIGNALS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):  # As nohup leaves it, or set from C.
                    self._handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if self.signal and error is None:  # The program around the run must stop all the same.
            raise Interrupted("Interrupted just as the run ended. Nothing of it is lost.", self.signal)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.signal:
            if number == signal.SIGINT:
                raise KeyboardInterrupt
            return
        self.signal = number
        if number == signal.SIGINT:
            with contextlib.suppress(OSError):  # Not `print`, which this handler may have interrupted.
                os.write(2, b"\nStopping once the work so far is saved. Interrupt again to stop without saving.\n")
        self._on_request()
