"""Running a function on several ranks, as child processes, from a command line, a script or a notebook alike.

Fabric's launcher runs the caller's script again and refuses notebooks. Torch's puts one more process between us and the
ranks, which hides who died first and orphans them when it is killed. Here each rank has one connection to the caller:
it carries the job, messages and the outcome, and when either end dies the other sees it close.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection, Pipe, wait
from types import FrameType, TracebackType
from typing import Any, TypeVar

import torch

from litlora.errors import Interrupted, TrainingError
from litlora.parallel.network import loopback_interface
from litlora.parallel.watchdog import SUPERVISED

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Torch would warn that a group's sends run in one order, which is how a pipeline's schedule is meant to run them.
QUIET_SENDS = "TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING"

Argument = TypeVar("Argument")
Returned = TypeVar("Returned")
# Shows the user a line of text or a progress event (see report/console.py). It has nothing to do with report.html.
# For a `Request`, it returns the caller's reply.
Report = Callable[[Any], Any]


class Request:
    """A message to the caller's process, whose reply the rank waits for."""


def launch(
    function: Callable[[Argument, Report], Returned], job: Argument, ranks: int, device_type: str, report: Report
) -> Returned:
    """Call `function(job, report)` on each rank of a new process group, and return rank 0's outcome.

    The first rank to fail ends them all, and its error is raised here. A signal to stop is passed on to the ranks.
    """
    processes: dict[Connection, subprocess.Popen[bytes]] = {}
    with tempfile.TemporaryDirectory(prefix="litlora-") as rendezvous_folder:
        try:
            for rank in range(ranks):
                ours, theirs = Pipe()
                with theirs:
                    processes[ours] = subprocess.Popen(
                        [sys.executable, "-m", "litlora.parallel.rank", str(theirs.fileno())],
                        pass_fds=[theirs.fileno()],
                        stdin=subprocess.DEVNULL,
                        env=_environment(rank, ranks),
                        start_new_session=True,  # So that Ctrl-C reaches only us, and we can end its children too.
                    )
            with StopRequest(lambda: _ask_to_stop(processes.values())) as stop:
                for connection in processes:
                    with contextlib.suppress(ConnectionError):  # A rank that is dead already is reported below.
                        connection.send((function, job, device_type, rendezvous_folder))
                return _supervise(processes, stop, report)
        finally:
            for connection, process in processes.items():
                with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS says the latter of a zombie.
                    os.killpg(process.pid, signal.SIGKILL)
                connection.close()
            for process in processes.values():
                process.wait()


class StopRequest:
    """Inside this context the first Ctrl-C, SIGTERM or SIGHUP is only noted, so that a run can save before it stops.

    Ctrl-C after that interrupts at once. A second SIGTERM doesn't, as a scheduler and a launcher may each send one.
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


def _ask_to_stop(processes: Iterable["subprocess.Popen[bytes]"]) -> None:
    """Ranks that are training save first. Those that are still loading just die, with nothing to lose."""
    for process in processes:
        process.terminate()


def _environment(rank: int, ranks: int) -> dict[str, str]:
    defaults = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback_interface())
    return {
        **defaults,
        QUIET_SENDS: "0",
        **os.environ,
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(ranks),
        # A cluster sets these on each of a job's machines, but this group has one machine.
        "LOCAL_WORLD_SIZE": str(ranks),
        "NODE_RANK": "0",
        "GROUP_RANK": "0",
        SUPERVISED: "1",
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // ranks)),
        # Import what the caller would import, and nothing that merely lies in the working directory.
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        "PYTHONSAFEPATH": "1",
    }


def _supervise(processes: dict[Connection, "subprocess.Popen[bytes]"], stop: StopRequest, report: Report) -> Any:
    connections = list(processes)
    ranks = {connection: rank for rank, connection in enumerate(connections)}
    outcomes: dict[int, Any] = {}
    while len(outcomes) < len(ranks):
        # Read all that is ready before acting on it: a death is the cause of the errors that come with it.
        ready = [connection for connection in wait(list(ranks)) if isinstance(connection, Connection)]
        messages = [(ranks[c], *_receive(c, ranks[c], processes[c], stop)) for c in ready]
        for rank, kind, content in messages:
            if isinstance(content, Interrupted):
                raise Interrupted(content.message, stop.signal or content.signal)
            if isinstance(content, Exception):  # Raised, or reported by the watchdog of a rank that is stuck.
                raise content
            if kind == "outcome":
                outcomes[rank] = content
            elif isinstance(content, Request):
                reply = report(content)
                with contextlib.suppress(ConnectionError):  # The next read shows how the rank died.
                    connections[rank].send(reply)
            else:
                report(content)
    return outcomes[0]


def _receive(
    connection: Connection, rank: int, process: "subprocess.Popen[bytes]", stop: StopRequest
) -> tuple[str, Any]:
    try:
        return connection.recv()
    except (EOFError, ConnectionError):
        status = process.wait()
    if stop.signal and status == -signal.SIGTERM:
        raise Interrupted("Interrupted outside the training loop, with nothing new to save.", stop.signal)
    cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
    hint = " That often means that the machine ran out of memory." if status == -signal.SIGKILL else ""
    raise TrainingError(f"Rank {rank} {cause}, so the run was ended.{hint}")
