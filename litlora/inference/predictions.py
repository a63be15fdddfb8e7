"""Predictions as a CSV file: the input's own columns, then the model's."""

import csv
import io
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from litlora.chat_format.json_text import as_text
from litlora.errors import OptionError
from litlora.runs import atomic

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # Also in the full-width forms
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")


def check_output(path: Path, inputs: Iterable[Path], overwrite: bool) -> None:
    if any(os.path.exists(each) and os.path.exists(path) and path.samefile(each) for each in inputs):
        raise OptionError(f"--output {path} is the input, which would be lost. Choose another name.")
    if os.path.isdir(path) or not (os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)):
        raise OptionError(
            f"Can't write --output {path}. Name a file in a folder that exists and that you may write to."
        )
    if os.path.lexists(path) and not overwrite:
        raise OptionError(f"--output {path} exists. Choose another name, or replace it with --overwrite.")


def write_predictions(path: Path, rows: Sequence[tuple[Mapping[str, Any], Mapping[str, Any]]]) -> None:
    """Each row is an input's fields, and the predicted ones."""
    own, added = (list({name: None for row in rows for name in row[side]}) for side in (0, 1))
    taken = {name.casefold() for name in own}
    # One suffix for all, so that `prediction_2` and `confidence_2` are seen to belong together.
    suffixes = (f"_{number}" if number > 1 else "" for number in count(1))
    suffix = next(each for each in suffixes if taken.isdisjoint(name + each for name in added))
    text = io.StringIO()
    # In quotes, a cell is not split where a spreadsheet expects semicolons.
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)
    writer.writerow(map(_cell, [*own, *(name + suffix for name in added)]))
    for fields, predicted in rows:
        writer.writerow(map(_cell, [*map(fields.get, own), *map(predicted.get, added)]))
    try:
        atomic.write_text(path, "\ufeff" + text.getvalue())  # Excel takes a file for UTF-8 only with this mark.
    except OSError as error:
        raise OptionError(f"Can't write --output {path}: {error.strerror}. Choose another place.") from None


def _cell(value: Any) -> str:
    """An apostrophe keeps a spreadsheet from running the text as a formula."""
    text = as_text(value).replace("\0", "\ufffd")  # Python 3.10's csv can't write it.
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
