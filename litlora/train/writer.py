"""Writing a checkpoint or the final model on a thread, while the ranks train on."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from litlora.errors import TrainingError
from litlora.parallel.watchdog import beat
from litlora.resume.atomic import partial_of
from litlora.resume.state import stored_tensors, write_tensors
from litlora.train.diagnosis import BadNumbers

_FILE_BYTES = 2**30  # The host holds two such files' tensors at most. Adapters usually fit one, and then nothing waits.


class StoredValues(Mapping[str, Tensor]):
    """The whole tensors that a checkpoint's state holds, each read when it is asked for."""

    def __init__(self, folder: Path) -> None:
        self._tensors = stored_tensors(folder)

    def __getitem__(self, name: str) -> Tensor:
        beat()
        return self._tensors[name].read()

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


class Writer:
    """One folder at a time. A write that fails leaves nothing behind, and its error is raised by the next call."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def write(self, folder: Path, tensors: Iterable[tuple[str, Tensor]], complete: Callable[[], None]) -> None:
        """Put the tensors into the state of `partial_of(folder)`, and then call `complete`, which publishes it."""
        self.wait()
        part: dict[str, Tensor] = {}
        size = 0
        for name, tensor in tensors:
            if part and size + tensor.nbytes > _FILE_BYTES:
                self._submit(folder, part, lambda: None)
                part, size = {}, 0
            part[name], size = tensor, size + tensor.nbytes
        self._submit(folder, part, complete)

    @property
    def is_idle(self) -> bool:
        return self._pending is None or self._pending.done()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def close(self) -> None:
        self._thread.shutdown()

    def _submit(self, folder: Path, part: dict[str, Tensor], then: Callable[[], None]) -> None:
        self.wait()
        self._pending = self._thread.submit(_write_part, folder, part, then)
        beat()


def _write_part(folder: Path, part: dict[str, Tensor], then: Callable[[], None]) -> None:
    try:
        if broken := next((name for name, tensor in part.items() if not tensor.isfinite().all()), None):
            raise BadNumbers(
                f"{folder} was not saved, because {broken} is not finite. Any earlier checkpoints are kept. "
                "The learning rate or the weight decay is likely too high: start again with a lower one."
            )
        write_tensors(partial_of(folder), part)
        part.clear()
        then()
    except BaseException as error:
        shutil.rmtree(partial_of(folder), ignore_errors=True)
        if isinstance(error, OSError | SafetensorError):
            raise cannot_write(folder, error) from None
        raise


def cannot_write(path: Path, error: Exception) -> TrainingError:
    cause = getattr(error, "strerror", None) or error
    return TrainingError(f"Could not save {path}: {cause}. Check the disk's free space. What was saved before is kept.")
