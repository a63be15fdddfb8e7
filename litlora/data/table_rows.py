"""CSV and TSV, with whichever separator and title lines the spreadsheet wrote."""

import csv
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from statistics import multimode
from typing import Literal, NamedTuple, TextIO

from litlora.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, LayoutTest, Row, read_lines
from litlora.errors import DataError

HEADER_SEARCH_ROWS = 30


class _Record(NamedTuple):
    line: int
    cells: tuple[str, ...]

    @property
    def width(self) -> int:
        """Spreadsheets pad short lines with empty cells."""
        return max((index + 1 for index, cell in enumerate(self.cells) if cell), default=0)


def read_table_rows(file: TextIO, name: str, separator: str, is_layout: LayoutTest) -> Iterator[Row]:
    """`separator` is the one that the file's name suggests. It settles a table with a single column."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    separator, found = _find_header(file, name, separator, is_layout)
    header_line, header, width = found.line, found.cells, found.width
    # Spreadsheets quote cells in TSV as in CSV, while in other programs' TSV a quote is just a character.
    plain = separator == "\t" and not _quotes_are_balanced(file, name, header_line)
    for line, cells in _records(file, name, separator, header_line, csv.QUOTE_NONE if plain else csv.QUOTE_MINIMAL):
        if not any(cell.strip() for cell in cells) or tuple(cells) == header:
            continue
        if len(cells) < width or any(cells[len(header) :]):
            raise DataError(
                f"{name}, line {line}: The row has {len(cells)} cells, but the header on line {header_line} has "
                f"{len(header)}. Put double quotes round any cell that holds a {separator!r} or a line break."
            )
        yield Row(f"{name}, line {line}", {column: cell for column, cell in zip(header, cells, strict=False) if column})


def _find_header(file: TextIO, name: str, usual: str, is_layout: LayoutTest) -> tuple[str, _Record]:
    """The earliest header under any separator. A later one would be a row of data, or a line inside a cell."""
    candidates = []
    for separator in dict.fromkeys(usual + ",;\t|"):
        if records := _first_records(file, name, separator):
            width = _table_width(records)
            # Only lines narrower than the table can be titles.
            top = records[: 1 + next(index for index, record in enumerate(records) if record.width >= width)]
            header = next((record for record in reversed(top) if is_layout(record.cells)), top[-1])
            named = is_layout(header.cells)
            plausible = width > 1 or (named and (separator == usual or header.width > 1))
            candidates.append(((not plausible, header.line, not named, -header.width), separator, header))
    if not candidates:
        return usual, _Record(0, ())
    _, separator, header = min(candidates, key=lambda candidate: candidate[0])
    if repeated := sorted({column for column in header.cells if column and header.cells.count(column) > 1}):
        raise DataError(
            f"{name}, line {header.line}: The header has the columns {repeated} twice. Rename or remove one."
        )
    return separator, header


def _first_records(file: TextIO, name: str, separator: str) -> list[_Record]:
    file.seek(0)
    reader = csv.reader(read_lines(file, name), delimiter=separator, skipinitialspace=True)
    records = []
    with suppress(csv.Error):  # The separator may be the wrong one. A real fault is reported when its row is read.
        for cells in islice(reader, HEADER_SEARCH_ROWS):
            records.append(_Record(reader.line_num, tuple(cell.strip() for cell in cells)))
    return [record for record in records if record.width]


def _table_width(records: list[_Record]) -> int:
    """Judged by the usual number of cells in the later rows, so that neither titles nor a broken row decide it."""
    usual = max(multimode(len(record.cells) for record in records[len(records) // 2 :]))
    return max(record.width for record in records if len(record.cells) == usual)


def _quotes_are_balanced(file: TextIO, name: str, header_line: int) -> bool:
    try:
        for _ in _records(file, name, "\t", header_line, csv.QUOTE_MINIMAL):
            pass
    except DataError:
        return False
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
            # Spaces round a cell are invisible in a spreadsheet, but in several lines they may be indentation.
            yield line, [cell if "\n" in cell else cell.strip(" ") for cell in cells]
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{name}, line {line}: The row that starts here can't be read ({error}). "
            'Close its quotes, and write a quote inside a quoted cell as "".'
        ) from None
