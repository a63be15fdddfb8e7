"""What every reader yields, and the limits that they share."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TextIO

from litlora.errors import DataError

MAX_ROW_CHARACTERS = 16_000_000
TOO_LARGE = f"The row is longer than {MAX_ROW_CHARACTERS:,} characters, which is the limit. Split or remove it."

LayoutTest = Callable[[tuple[str, ...]], bool]  # Do these field names say what to train on?


class Row(NamedTuple):
    place: str  # Such as "train.jsonl, line 7".
    fields: dict[str, Any]


def check_utf8(text: str, name: str, first_line: int) -> str:
    """Files are opened with `surrogateescape`, so that a bad byte can be reported with its line."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line = first_line + text.count("\n", 0, error.start)
        raise DataError(
            f"{name}, line {line}: The file is not UTF-8 text. Save it with the UTF-8 encoding (in Excel, CSV UTF-8)."
        ) from None
    return text


def read_lines(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise DataError(f"{name}, line {number}: {TOO_LARGE}")
        yield check_utf8(line, name, number)
