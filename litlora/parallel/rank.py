"""The program of a child process that `launch` starts."""

import contextlib
import os
import queue
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist

from litlora.errors import Interrupted, LitLoRAError, TrainingError
from litlora.output import unfailing_output
from litlora.parallel.launch import Request


@unfailing_output()
def main(connection: Connection) -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    replies: queue.SimpleQueue[object] = queue.SimpleQueue()
    caller_watch = threading.Thread(target=_end_with_caller, args=(connection, replies))
    sending = threading.Lock()  # The watchdog reports from its own thread.

    def send(kind: str, content: object) -> None:
        with sending, contextlib.suppress(ConnectionError):  # If the caller is gone, `_end_with_caller` ends us.
            connection.send((kind, content))

    def report(event: object) -> object:
        send("report", event)
        return replies.get() if isinstance(event, Request) else None

    try:
        try:
            function, job, device_type, rendezvous_folder = connection.recv()
        finally:
            caller_watch.start()
        device = torch.device("cuda", rank) if device_type == "cuda" else None
        store = dist.FileStore(os.path.join(rendezvous_folder, "store"), ranks)
        backend = dist.get_default_backend_for_device(device_type)
        dist.init_process_group(backend, rank=rank, world_size=ranks, store=store, device_id=device)
        message = ("outcome", function(job, report))
    except (LitLoRAError, Interrupted) as error:
        message = ("error", error)
    except Exception as error:
        summary = f"Rank {rank} failed with {type(error).__name__}: {error}"
        message = ("error", TrainingError(f"{summary}\n\n{traceback.format_exc().rstrip()}"))
    sys.stdout.flush()
    send(*message)
    # Stay until the caller ends us. Leaving now would break the others' connections and bury the cause in their errors.
    caller_watch.join()


def _end_with_caller(connection: Connection, replies: queue.SimpleQueue[object]) -> None:
    with contextlib.suppress(EOFError, OSError):
        while True:
            replies.put(connection.recv())
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)  # A compiler process that held it open would hide this rank's death.
    main(Connection(descriptor))
