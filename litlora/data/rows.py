"""What every reader yields, and the limits that they share."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TextIO

from litlora.checkpoint.messages import is_parts, is_turn_list
from litlora.errors import DataError

MAX_ROW_CHARACTERS = 16_000_000
TOO_LARGE = f"The row is longer than {MAX_ROW_CHARACTERS:,} characters, which is the limit. Split or remove it."

LayoutTest = Callable[[tuple[str, ...]], bool]  # Do these field names say what to train on?


class Row(NamedTuple):
    place: str  # Such as "train.jsonl, line 7".
    fields: dict[str, Any]


def as_fields(value: Any) -> Any:
    """A bare list of turns is a conversation."""
    return {"messages": value} if is_turn_list(value) else value


def transposed(columns: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows of a table whose columns are lists or, as pandas writes them, objects by index. Empty for all else."""
    indexed = []
    for column in columns.values():
        if not isinstance(column, list | dict) or is_parts(column) or is_turn_list(column) or is_turn_list([column]):
            return []
        indexed.append(column if isinstance(column, dict) else dict(enumerate(column)))
    if not indexed or any(column.keys() != indexed[0].keys() for column in indexed):
        return []
    return [{name: column[index] for name, column in zip(columns, indexed, strict=True)} for index in indexed[0]]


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
