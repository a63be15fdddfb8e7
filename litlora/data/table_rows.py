"""CSV and TSV, with whichever separator and title lines the spreadsheet wrote."""

import csv
from collections.abc import Iterator
from itertools import islice
from typing import Literal, TextIO

from litlora.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, LayoutTest, Row, read_lines
from litlora.errors import DataError

HEADER_SEARCH_LINES = 30


def read_table_rows(file: TextIO, name: str, separator: str, is_layout: LayoutTest) -> Iterator[Row]:
    """`separator` is the one that the file's name suggests. It settles a table with a single column."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    separator, header_line, header = _find_header(file, name, separator, is_layout)
    # Spreadsheets quote cells in TSV as in CSV, while in other programs' TSV a quote is just a character.
    plain = separator == "\t" and not _quotes_are_balanced(file, name, header_line)
    width = max((index + 1 for index, column in enumerate(header) if column), default=0)
    for line, cells in _records(file, name, separator, header_line, csv.QUOTE_NONE if plain else csv.QUOTE_MINIMAL):
        if not any(cell.strip() for cell in cells) or tuple(cells) == header:
            continue
        if len(cells) < width or any(cells[len(header) :]):
            raise DataError(
                f"{name}, line {line}: The row has {len(cells)} cells, but the header on line {header_line} has "
                f"{len(header)}. Put double quotes round any cell that holds a {separator!r} or a line break."
            )
        yield Row(f"{name}, line {line}", {column: cell for column, cell in zip(header, cells, strict=False) if column})


def _find_header(file: TextIO, name: str, usual: str, is_layout: LayoutTest) -> tuple[str, int, tuple[str, ...]]:
    """The first of the widest lines that name a layout. Failing that, the best line to quote in the error."""
    candidates = []
    for number, line in enumerate(islice(read_lines(file, name), HEADER_SEARCH_LINES), start=1):
        for separator in dict.fromkeys(usual + ",;\t|"):
            cells = next(csv.reader([line.replace("\0", "")], delimiter=separator, skipinitialspace=True))
            if any(columns := tuple(cell.strip() for cell in cells)):
                candidates.append((separator, number, columns))
    if not candidates:
        return usual, 0, ()
    if headers := [candidate for candidate in candidates if is_layout(candidate[2])]:
        separator, number, columns = max(headers, key=lambda candidate: len(candidate[2]))
    else:
        separator, number, columns = next((c for c in candidates if sum(map(bool, c[2])) > 1), candidates[0])
    if repeated := sorted({column for column in columns if column and columns.count(column) > 1}):
        raise DataError(f"{name}, line {number}: The header has the columns {repeated} twice. Rename or remove one.")
    return separator, number, columns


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
