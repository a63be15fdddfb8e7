"""A sheet of an Excel workbook, with its cells as text."""

import datetime
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from decimal import ROUND_HALF_UP, Context, Decimal
from itertools import islice
from pathlib import Path
from typing import IO, Any

from litlora.data.archives import open_archive, open_data
from litlora.data.csv_reader import HEADER_SEARCH_ROWS, Header, Record, choose_header, trimmed
from litlora.data.rows import Row, SchemaTest
from litlora.errors import DataError

_WORDS = r'(?:"[^"]*"|\[\$[^]]*]|[\\_*].|[$£€¥ ])*'  # Around the digits: quoted text, a currency, or padding
_PLAIN_NUMBER = re.compile(rf"({_WORDS})(#,##)?(0+)(?:\.(0+))?(%?)({_WORDS})(?:;.*)?")  # Such as 0.00, 0% or $#,##0
_WORD = re.compile(r'"([^"]*)"|\[\$([^]-]*)[^]]*]|\\(.)|[_*].')
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-Fa-f])_")  # How the format stores a character that XML can't


def read_workbook(
    file: IO[bytes], name: str, sheet: str | None, is_schema: SchemaTest, keep_empty: bool = False
) -> Iterator[Row]:
    with _opened(file, name) as sheets:
        from openpyxl.utils import get_column_letter

        chosen = _choose_sheet(sheets, name, sheet)
        name = f"{name}/{sheet}" if sheet else name
        if (found := _header(chosen, is_schema)) is None:
            return
        header = Header(found, f"{name}, row", is_schema)
        below = (record for record in _records(_rows_with_results(chosen, file, name)) if record.line > found.line)
        last = found.line
        for number, cells in _fill_merged(below, chosen):
            if keep_empty:
                yield from (Row(f"{name}, row {empty}", {}) for empty in range(last + 1, number))
            last = number
            if not header.is_repeated(number, cells):
                fields = header.fields([*cells, *[""] * (found.width - len(cells))])
                fields |= {f"column {get_column_letter(at + 1)}": cells[at] for at in header.unnamed(cells)}
                yield Row(f"{name}, row {number}", fields)


def known_sheets(path: Path, is_schema: SchemaTest) -> dict[str, bool]:
    """For each sheet that has data, whether its header says what to train on."""
    with open_data(path, random_access=True) as (file, _, _), _opened(file, str(path)) as sheets:
        headers = {sheet.title: _header(sheet, is_schema) for sheet in sheets}
        return {title: is_schema(header.cells) for title, header in headers.items() if header}


@contextmanager
def _opened(file: IO[bytes], name: str, results: bool = True) -> Iterator[list[Any]]:
    try:
        import openpyxl
    except ImportError:
        raise DataError(f"Reading {name} needs the extra litlora[xlsx]. Get it with: pip install openpyxl") from None
    open_archive(file, name).close()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About styles and drawings
            book = openpyxl.load_workbook(file, read_only=True, data_only=results, keep_links=False)
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some programs state too small a size, and the rows past it would be lost.
        yield book.worksheets
    except DataError:
        raise
    except Exception as error:  # openpyxl passes on whatever a damaged part makes it run into.
        raise DataError(f"Can't read {name} as a workbook: {error!r:.200}. Save it again as .xlsx.") from None


def _header(sheet: Any, is_schema: SchemaTest) -> Record | None:
    first = [record.stripped() for record in islice(_records(sheet.rows), HEADER_SEARCH_ROWS)]
    return choose_header(first, is_schema) if first else None


def _choose_sheet(sheets: list[Any], name: str, wanted: str | None) -> Any:
    filled = {sheet.title: sheet for sheet in sheets if next(_records(sheet.rows), None)}
    if wanted in filled:
        return filled[wanted]
    if wanted is None and len(filled) <= 1:
        return next(iter(filled.values()), sheets[0])
    example = f"{name}/{next(iter(filled), 'SHEET')}"
    raise DataError(f"{name} has data in the sheets {list(filled)}. Name each one to use, as in {example!r}.")


def _rows_with_results(sheet: Any, file: IO[bytes], name: str) -> Iterator[tuple[Any, ...]]:
    """A formula that was never calculated reads as an empty cell, so the sheet is read with its formulas as well."""
    with _opened(file, name, results=False) as sheets:
        as_typed = next(other for other in sheets if other.title == sheet.title)
        for row, typed_row in zip(sheet.rows, as_typed.rows, strict=True):
            for cell, typed in zip(row, typed_row, strict=True):
                if typed.data_type == "f" and cell.value is None and cell.data_type != "str":
                    raise DataError(
                        f"{name}: The cell {typed.coordinate} holds a formula, but not its result. "
                        "Open the file in a spreadsheet program, and save it again."
                    )
            yield row


def _fill_merged(records: Iterable[Record], sheet: Any) -> Iterator[Record]:
    """A cell that is merged over several rows is stored in the first only, and applies to them all."""
    from openpyxl.utils import range_boundaries
    from openpyxl.xml.functions import iterparse

    merges = defaultdict(list)  # By their first row
    with sheet._get_source() as source:  # A sheet that is streamed has no `merged_cells`.
        for _, element in iterparse(source):
            if element.tag.endswith("}mergeCell"):
                column, first_row, _, last_row = range_boundaries(element.get("ref"))
                merges[first_row].append((column - 1, last_row))
            element.clear()
    above: dict[int, tuple[int, str]] = {}  # By column: the last row of its merged cell, and the text
    for number, cells in records:
        above = {column: merged for column, merged in above.items() if merged[0] >= number}
        above |= {
            column: (last_row, cells[column]) for column, last_row in merges.get(number, ()) if column < len(cells)
        }
        filled = [*cells, *[""] * (max(above, default=0) + 1 - len(cells))]
        yield Record(number, tuple(cell or above.get(column, (0, ""))[1] for column, cell in enumerate(filled)))


def _records(rows: Iterable[tuple[Any, ...]]) -> Iterator[Record]:
    for number, row in enumerate(rows, start=1):
        record = Record(number, tuple(trimmed(_text(cell)) if cell.value is not None else "" for cell in row))
        if record.stripped().width:
            yield Record(number, record.cells[: record.width])


def _text(cell: Any) -> str:
    value = cell.value
    if cell.data_type == "e":  # Such as #N/A
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return re.sub(r"\r\n?", "\n", _ESCAPED_CONTROL.sub(lambda code: chr(int(code[1], 16)), str(value)))


def _number(value: float, number_format: str) -> str:
    """As a plain format shows it, or else its value to the 15 digits that Excel keeps."""
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")
    if not (plain := _PLAIN_NUMBER.fullmatch(number_format)):
        return f"{number:f}"
    before, grouped, zeros, decimals, percent, after = plain.groups("")
    rounding = Context(prec=400, rounding=ROUND_HALF_UP)
    number = rounding.quantize(number * (100 if percent else 1), Decimal(1).scaleb(-len(decimals)))
    digits = f"{number.copy_abs():0{len(zeros) + bool(decimals) + len(decimals)}{',' if grouped else ''}f}"
    before, after = (_WORD.sub(r"\1\2\3", words) for words in (before, after))
    return f"{'-' if number < 0 else ''}{before.lstrip()}{digits}{percent}{after}"
