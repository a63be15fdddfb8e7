"""A data file that is downloaded once, from `data.url`."""

import os
import tempfile
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from litlora.data.readers import FORMATS, format_of
from litlora.errors import DataError

_TIMEOUT_SECONDS, _CHUNK_BYTES = 60, 2**20


def download_if_absent(url: str, path: Path) -> None:
    if path.exists():
        return
    if format_of(path) is None:  # A recipe from elsewhere must not be able to write just any file.
        raise DataError(f"data.url would be saved as {path}. Give data.path one of the endings {', '.join(FORMATS)}.")
    try:
        with urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent, prefix=".download-") as folder:
                with open(Path(folder, path.name), "wb") as file:
                    while chunk := response.read(_CHUNK_BYTES):
                        file.write(chunk)
                if response.length:  # Reading in chunks does not raise when the connection ends early.
                    raise ConnectionError
                os.replace(file.name, path)
    except (OSError, ValueError, HTTPException) as error:
        cause = getattr(error, "strerror", None) or getattr(error, "reason", type(error).__name__)
        raise DataError(
            f"There is no {path}, and it can't be downloaded from data.url ({cause}). "
            "Check the connection, put the file there yourself, or name other data with --data FILE."
        ) from None
