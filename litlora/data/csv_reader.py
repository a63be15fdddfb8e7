"""CSV and TSV, with whichever separator and title lines the spreadsheet wrote."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from statistics import multimode
from typing import Literal, NamedTuple, TextIO

from litlora.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, Row, SchemaTest, read_lines
from litlora.errors import DataError

HEADER_SEARCH_ROWS = 30
MAX_COLUMNS = 200_000
_COLUMN_NAME = re.compile(r"[^\W\d][\w ]{0,30}")


class Record(NamedTuple):
    line: int
    cells: tuple[str, ...]

    @property
    def width(self) -> int:
        """Spreadsheets pad short lines with empty cells."""
        return next((index for index in range(len(self.cells), 0, -1) if self.cells[index - 1]), 0)

    def stripped(self) -> "Record":
        return Record(self.line, tuple(cell.strip() for cell in self.cells))


class Header:
    """The names of a table's columns. Where files were joined, the header comes again, perhaps in another order."""

    def __init__(self, record: Record, where: str, is_schema: SchemaTest) -> None:
        """`where` is a place without its number, such as "train.csv, line"."""
        self.where, self.names, self.is_schema = where, record.cells, is_schema
        if len(self.names) > MAX_COLUMNS:
            raise DataError(
                f"{where} {record.line}: The table has over {MAX_COLUMNS:,} columns, which is the limit. "
                "Keep only those to train on."
            )
        if repeated := sorted(name for name, count in Counter(self.names).items() if name and count > 1):
            raise DataError(
                f"{where} {record.line}: The header has the columns {repeated!r:.200} twice. Rename or remove one."
            )
        self._spellings = {name.casefold(): name for name in self.names if name}

    def fields(self, cells: Sequence[str]) -> dict[str, str]:
        return {name: cell for name, cell in zip(self.names, cells, strict=False) if name}

    def unnamed(self, cells: Sequence[str]) -> list[int]:
        """The indices of the filled cells that are under no name. Those before the first name are pandas' index."""
        first = next((index for index, name in enumerate(self.names) if name), 0)
        indices = range(first, len(cells))
        return [at for at in indices if cells[at].strip() and not (at < len(self.names) and self.names[at])]

    def is_repeated(self, number: int, cells: Sequence[str]) -> bool:
        """Whether this row repeats the header. If so, its order of columns holds from here on."""
        if tuple(cells) == self.names:
            return True
        filled = [cell for cell in cells if cell]
        if len(filled) < 2 or not all(map(_COLUMN_NAME.fullmatch, filled)):
            return False
        names = {cell.casefold() for cell in filled}
        if len(names) == len(filled) and names == self._spellings.keys():
            self.names = tuple(self._spellings.get(cell.casefold(), "") for cell in cells)
            return True
        if names & self._spellings.keys() - {"text"} and min(map(len, names)) > 1 and self.is_schema(tuple(cells)):
            raise DataError(
                f"{self.where} {number}: {filled!r:.200} looks like the header of another table, with other columns. "
                "Keep each table in a file of its own."
            )
        return False


def trimmed(cell: str) -> str:
    """Spaces around a cell are invisible in a spreadsheet, but in several lines they may be indentation."""
    return cell if "\n" in cell else cell.strip(" ")


def read_table_rows(
    file: TextIO, name: str, separator: str, is_schema: SchemaTest, whole: bool = False
) -> Iterator[Row]:
    """`separator` is the one that the file's name suggests. It settles a table with a single column.

    Args:
        whole: Also give the empty rows, and a first column that has no name, such as pandas' index.
    """
    separator, found, below = _find_header(file, name, separator, is_schema)
    header, width = Header(found, f"{name}, line", is_schema), found.width
    # Some programs end every row, but not the header, with a separator.
    most = max(len(found.cells), min(multimode(len(record.cells) for record in below), default=0))
    # Spreadsheets quote cells in TSV as in CSV, while in other programs' TSV a quote is just a character.
    plain = separator == "\t" and not _quotes_cells(file, name, found)
    for line, cells in _records(file, name, separator, found.line, csv.QUOTE_NONE if plain else csv.QUOTE_MINIMAL):
        if not any(cell.strip() for cell in cells):
            if whole:
                yield Row(f"{name}, line {line}", {})
            continue
        if header.is_repeated(line, cells):
            continue
        if not width <= len(cells) <= most:
            raise DataError(
                f"{name}, line {line}: The row has {len(cells)} cells, but the header on line {found.line} has "
                f"{len(found.cells)}. Put double quotes around any cell that holds a {separator!r} or a line break."
            )
        if unnamed := header.unnamed(cells):
            raise DataError(
                f"{name}, line {line}: The cell {cells[unnamed[0]]!r:.60} is in column {unnamed[0] + 1}, which has no "
                f"name. If an unquoted {separator!r} split a cell, put double quotes around it. Else name the column."
            )
        index = {"": cells[0]} if whole and not header.names[0] else {}
        yield Row(f"{name}, line {line}", index | header.fields(cells))


def is_table(file: TextIO, name: str, is_schema: SchemaTest, refuse_doubt: bool) -> bool:
    """Whether a `.txt` file is a table. Excel gives that ending to one with tabs."""
    separator, header, below = _find_header(file, name, "\t", is_schema)
    if header.width < 2 or not below:
        return False
    regular, tabs = all(len(record.cells) == len(header.cells) for record in below), separator == "\t"
    if is_schema(header.cells):
        return (regular or header.line == 1) if tabs else (regular and header.line == 1)
    if refuse_doubt and tabs and regular and header.line == 1 and all(record.cells[0] for record in below):
        raise DataError(
            f"{name} may be a table, since its lines each hold {len(header.cells)} cells between tabs, but its first "
            "line names no fields that litlora knows. For a table, give it a header and the ending .tsv. For one "
            "document, give it the ending .text."
        )
    return False


def choose_header(records: list[Record], is_schema: SchemaTest) -> Record:
    """The header among a table's first records. Only those that are narrower than the table can be titles."""
    width = _table_width(records)
    top = records[: 1 + next(index for index, record in enumerate(records) if record.width >= width)]
    return next((record for record in reversed(top) if is_schema(record.cells)), top[-1])


def _find_header(file: TextIO, name: str, usual: str, is_schema: SchemaTest) -> tuple[str, Record, list[Record]]:
    """The earliest header under any separator, and the first records below it.

    A later one would be a row of data, or a line inside a cell.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    candidates = []
    for separator in dict.fromkeys(usual + ",;\t|"):
        if records := _first_records(file, name, separator):
            header = choose_header(records, is_schema)
            named = is_schema(header.cells)
            plausible = _table_width(records) > 1 or (named and (separator == usual or header.width > 1))
            below = [record for record in records if record.line > header.line]
            candidates.append(((not plausible, header.line, not named, -header.width), (separator, header, below)))
    return min(candidates, key=lambda candidate: candidate[0])[1] if candidates else (usual, Record(0, ()), [])


def _first_records(file: TextIO, name: str, separator: str) -> list[Record]:
    file.seek(0)
    reader = csv.reader(read_lines(file, name), delimiter=separator, skipinitialspace=True)
    records = []
    with suppress(csv.Error):  # The separator may be the wrong one. A real fault is reported when its row is read.
        for cells in islice(reader, HEADER_SEARCH_ROWS):
            # One cell past the limit is enough to refuse it, should this be the separator and the header.
            records.append(Record(reader.line_num, tuple(cells[: MAX_COLUMNS + 1])).stripped())
    return [record for record in records if record.width]


def _table_width(records: list[Record]) -> int:
    """Judged by the usual number of cells in the later rows, so that neither titles nor a broken row decide it."""
    usual = max(multimode(len(record.cells) for record in records[len(records) // 2 :]))
    return max(record.width for record in records if len(record.cells) == usual)


def _quotes_cells(file: TextIO, name: str, header: Record) -> bool:
    """Whether a TSV's quotes enclose cells. Two stray ones can look as if they did, and would swallow whole rows."""
    doubtful = None
    try:
        for line, cells in _records(file, name, "\t", header.line, csv.QUOTE_MINIMAL):
            if doubtful is None and any("\n" in cell and "\t" in cell for cell in cells):
                rows = [text.split("\t") for text in "\t".join(cells).split("\n") if text.strip()]
                if all(len(row) == len(header.cells) and row[0].strip() for row in rows):
                    doubtful = line
    except DataError:
        return False
    if doubtful is not None:
        raise DataError(
            f"{name}, line {doubtful}: A cell opens with a double quote that closes only on a later line, but each "
            'of those lines looks like a row. If the quote is text, write the cell in quotes, with "" for it. '
            "Or save the table as CSV."
        )
    return True


def _records(
    file: TextIO, name: str, separator: str, header_line: int, quoting: Literal[0, 3]
) -> Iterator[tuple[int, list[str]]]:
    file.seek(0)
    lines = islice(read_lines(file, name), header_line, None)
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
    line = header_line + 1
    try:
        for cells in reader:
            if sum(map(len, cells)) > MAX_ROW_CHARACTERS:
                raise DataError(f"{name}, line {line}: {TOO_LARGE}")
            yield line, list(map(trimmed, cells))
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{name}, line {line}: The row that starts here can't be read ({error}). "
            'Close its quotes, and write a quote inside a quoted cell as "".'
        ) from None
