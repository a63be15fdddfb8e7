"""JSON Lines and JSON arrays, read a row at a time so that a file of any size fits in memory."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from litlora.checkpoint.json_text import TOO_DEEP, check_json
from litlora.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, LayoutTest, Row, check_utf8
from litlora.errors import DataError

CHUNK_CHARACTERS = 1 << 20
WRAPPERS = {"data", "rows", "records", "examples", "instances", "items"}
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")  # Files joined with `cat` keep their byte-order marks.
_DECODER = json.JSONDecoder()


def read_json_rows(file: TextIO, name: str, is_layout: LayoutTest) -> Iterator[Row]:
    """The content decides between the two forms, since `.json` and `.jsonl` are used for both."""
    cursor = _Cursor(file, name)
    in_array = False
    while character := cursor.next_character():
        if character == ("]" if in_array else "["):
            in_array = not in_array
            cursor.advance(cursor.position + 1)
        elif in_array:
            yield cursor.read_row()
        else:
            yield from _unwrap(cursor.read_row(), is_layout)
    if in_array:
        raise DataError(f"{cursor.place}: The file ends before its closing `]`. Export or download it again.")


def _unwrap(row: Row, is_layout: LayoutTest) -> list[Row]:
    """Some exports put the rows in an object, as in {"version": 1, "data": [...]}."""
    if WRAPPERS.isdisjoint(row.fields):
        return [row]
    lists = {name: value for name, value in row.fields.items() if isinstance(value, list)}
    if len(lists) == 1 and not is_layout(tuple(row.fields)):
        ((name, items),) = lists.items()
        if name in WRAPPERS and all(isinstance(item, dict) for item in items):
            return [Row(f"{row.place}, item {number}", item) for number, item in enumerate(items, start=1)]
    return [row]


class _Cursor:
    def __init__(self, file: TextIO, name: str) -> None:
        self.file, self.name = file, name
        self.text, self.position, self.line = "", 0, 1

    @property
    def place(self) -> str:
        return f"{self.name}, line {self.line}"

    def advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def next_character(self) -> str:
        """Skip to the next thing that isn't a separator. Empty at the end of the file."""
        while True:
            gap = _BETWEEN_ROWS.match(self.text, self.position)
            self.advance(gap.end() if gap else self.position)
            if self.position < len(self.text) or not self._read_more():
                return self.text[self.position : self.position + 1]

    def read_row(self) -> Row:
        place = self.place
        fields, end = self._decode()
        try:
            if end - self.position > MAX_ROW_CHARACTERS:
                raise DataError(TOO_LARGE)
            check_json(fields, self.text[self.position : end])
            if not isinstance(fields, dict):
                raise DataError(f'A row should be a JSON object such as {{"text": "..."}}, not {fields!r:.60}.')
        except DataError as error:
            raise DataError(f"{place}: {error}") from None
        self.advance(end)
        return Row(place, fields)

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                return _DECODER.raw_decode(self.text, self.position)
            except RecursionError:
                raise DataError(f"{self.place}: {TOO_DEEP}") from None
            except json.JSONDecodeError as error:
                # A row that is only cut short by the chunk fails in its last few characters, or in an open string.
                cut_short = error.pos > len(self.text) - 16 or error.msg.startswith("Unterminated string")
                if cut_short and len(self.text) - self.position > MAX_ROW_CHARACTERS:
                    raise DataError(f"{self.place}: {TOO_LARGE}") from None
                if not (cut_short and self._read_more()):
                    line = self.line + self.text.count("\n", self.position, error.pos)
                    raise DataError(
                        f"{self.place}: The row that starts here is not valid JSON ({error.msg.removesuffix(' at')} at "
                        f"line {line}, before {self.text[error.pos : error.pos + 20]!r}). Mend or remove it."
                    ) from None
            except ValueError as error:  # An integer with thousands of digits.
                raise DataError(f"{self.place}: {error}. Put the number in quotes.") from None

    def _read_more(self) -> bool:
        rest = self.text[self.position :]
        # Doubling keeps the repeated attempts at a long row linear in its length.
        chunk = self.file.read(max(CHUNK_CHARACTERS, len(rest)))
        if chunk:
            self.text, self.position = rest + check_utf8(chunk, self.name, self.line + rest.count("\n")), 0
        return bool(chunk)
