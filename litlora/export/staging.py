"""An output folder that gets its name only when it is complete, and never takes the place of anything."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from litlora.errors import LitLoRAError, OptionError

_SPARE_BYTES = 2**26  # For the tokenizer and the other small files


def choose_out_dir(given: str | None, kind: str, adapter: Path, base: Path) -> Path:
    adapter = adapter.resolve()
    beside = adapter.with_name(kind if adapter.name == "final" else f"{kind}-{adapter.name}")
    folder = beside if given is None else Path(given).expanduser().resolve()
    if folder.is_relative_to(base.resolve()) and not adapter.is_relative_to(base.resolve()):
        raise OptionError(f"{folder} is in the base model's folder, which stays as it is. Choose another --out_dir.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise OptionError(f"{folder} exists and is not an empty folder. Remove it, or choose another --out_dir.")
    if folder == Path.cwd() or folder.is_mount():
        raise OptionError(f"{folder} can't be replaced by a finished folder. Choose an --out_dir inside it.")
    return folder


@contextmanager
def staged(folder: Path, size: int) -> Iterator[Path]:
    """Yields an empty folder on the same disk, which is removed after a failure."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(folder.parent).free
        scratch = tempfile.TemporaryDirectory(prefix=f".{folder.name}.partial-", dir=folder.parent)
    except OSError as error:
        raise OptionError(f"Can't write to {folder}: {error.strerror}. Choose another --out_dir.") from None
    with scratch:
        if free < size + _SPARE_BYTES:
            raise OptionError(
                f"{folder} needs {(size + _SPARE_BYTES) / 1e9:.2f} GB, but its disk has {free / 1e9:.2f} GB free. "
                "Make room, or choose an --out_dir on another disk."
            )
        partial = Path(scratch.name, folder.name)  # The scratch folder itself is closed to other users.
        try:
            partial.mkdir()
            yield partial
            for path in partial.iterdir():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            partial.rename(folder)  # Fails if someone has put files there in the meantime.
        except BrokenPipeError:
            raise
        except OSError as error:
            raise LitLoRAError(f"Could not write {folder}: {error.strerror or error}. Nothing was kept.") from None
