"""What every reader yields, and the limits that they share."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TextIO

from litlora.chat_format.messages import is_parts, is_turn_list
from litlora.errors import DataError

MAX_ROW_CHARACTERS = 16_000_000
TOO_LARGE = f"The row is longer than {MAX_ROW_CHARACTERS:,} characters, which is the limit. Split or remove it."

BARE_TEXT = ""  # The one field of a prompt that is a line of text, or a string in a JSON list

SchemaTest = Callable[[tuple[str, ...]], bool]  # Do these field names say what to train on?


class Row(NamedTuple):
    place: str  # Such as "train.jsonl, line 7".
    fields: dict[str, Any]
    file: int = 0  # Which of its dataset's files it is from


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


def not_decoded(place: str, encoding: str | None) -> DataError:
    return DataError(
        f"{place}: The file is not {(encoding or 'utf-8').upper().removesuffix('-SIG')} text. Save it as UTF-8, or "
        "name its encoding, such as --data.encoding cp1252 for Excel's CSV in Western languages, or utf-16-le."
    )


def check_decoded(text: str, file: TextIO, name: str, first_line: int) -> str:
    """Files are opened with `surrogateescape`, so that a bad byte can be reported with its line."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line = first_line + text.count("\n", 0, error.start)
        raise not_decoded(f"{name}, line {line}", file.encoding) from None
    if first_line == 1 and "\0" in text[:16]:  # The bytes of Latin letters in UTF-16 are valid UTF-8.
        raise not_decoded(f"{name}, line 1", file.encoding)
    return text


def read_lines(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise DataError(f"{name}, line {number}: {TOO_LARGE}")
        # Files joined with `cat` keep their byte-order marks.
        yield check_decoded(line, file, name, number).removeprefix("\ufeff")
