"""Files and Python objects to rows. A file's name gives its format."""

import codecs
import io
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from typing import IO, Any, TextIO

import numpy as np
from tqdm import tqdm

from litlora.chat_format.json_text import TOO_DEEP, WrittenFloat, dump_json, parse_json
from litlora.data.archives import COMPRESSIONS, open_data
from litlora.data.csv_reader import is_table, read_table_rows
from litlora.data.excel_reader import read_workbook
from litlora.data.json_reader import read_json_rows
from litlora.data.rows import (
    BARE_TEXT,
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    Row,
    SchemaTest,
    as_fields,
    not_decoded,
    read_lines,
    transposed,
)
from litlora.errors import DataError

IN_MEMORY = "The data"
_ACCEPTED = "Pass a list of dicts, a dict of columns, a pandas frame or a `datasets.Dataset`."
_FORMATS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **{f".{kind}": kind for kind in ("csv", "tsv", "xlsx", "parquet", "arrow")},
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".rst"), "text"),
    ".zip": "zip",  # It is listed like a folder, so it never comes to `read_file`.
}
ENDINGS = ", ".join(_FORMATS)
DOCUMENT_CHARACTERS = 1_000_000
_ARROW_ROWS = 256  # Made into Python objects at a time
_BYTE_ORDER_MARKS = {  # UTF-32's begins like UTF-16's.
    **dict.fromkeys((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    **dict.fromkeys((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    codecs.BOM_UTF8: "utf-8-sig",
}


def read_file(path: Path, is_schema: SchemaTest, encoding: str | None = None, bare_text: bool = False) -> Iterator[Row]:
    """`path` may name a workbook's sheet, as `book.xlsx/Sheet1` does.

    Args:
        bare_text: For prompts. Each line of a text file, and each string in a JSON list, is a row of `BARE_TEXT`.
            A table keeps its empty rows, so that predictions can keep their places.
    """
    sheet = None
    if format_of(path.parent) == "xlsx" and not path.parent.is_dir():
        path, sheet = path.parent, path.name
    if (kind := format_of(path)) is None:
        raise DataError(
            f"Can't tell the format of {path} from its name. Save it as one of {ENDINGS}. "
            f"One of {', '.join(COMPRESSIONS)} may follow."
        )
    try:
        with (
            open_data(path, random_access=kind in ("xlsx", "parquet")) as (file, stored, size),
            progress_bar(path.name, total=size, unit="B") as bar,
        ):
            if kind == "xlsx":
                rows = read_workbook(file, str(path), sheet, is_schema, keep_empty=bare_text)
            elif kind in ("parquet", "arrow"):
                rows = read_python_rows(_arrow_records(file, str(path), kind), str(path))
            else:
                rows = _read_text(_decoded(file, encoding), path, is_schema, bare_text)
            for count, row in enumerate(rows):
                if count % 64 == 0:
                    bar.update(stored.tell() - bar.n)
                yield row
    except OSError as error:
        raise DataError(f"Can't read {path}: {error}. Check that the file is readable and complete.") from None


def read_python_rows(records: Iterable[Any], name: str) -> Iterator[Row]:
    """Python objects go through JSON, so that they mean what they would in a file."""
    for number, record in enumerate(map(as_fields, records), start=1):
        place = f"{name}, row {number}"
        try:
            if not isinstance(record, Mapping):
                raise DataError(f'A row should be a dict such as {{"text": "..."}}, not a {type(record).__name__}.')
            text = dump_json(record, default=_as_json)
            if len(text) > MAX_ROW_CHARACTERS:
                raise DataError(TOO_LARGE)
            # Escaped again, half of a character is reported as it is in a file.
            fields = parse_json(text.encode(errors="backslashreplace").decode(), "A row")
        except RecursionError:
            raise DataError(f"{place}: {TOO_DEEP}") from None
        except DataError as error:
            raise DataError(f"{place}: {error}") from None
        except (TypeError, ValueError) as error:
            raise DataError(f"{place}: The row can't be written as JSON ({error}). Use plain values.") from None
        yield Row(place, fields)


def records_of(rows: Any) -> Iterable[Any]:
    if hasattr(rows, "itertuples"):
        records = zip(*(_cells(column) for _, column in rows.items()), strict=True)
        return (dict(zip(map(str, rows.columns), record, strict=True)) for record in records)
    if isinstance(rows, Mapping):
        return _records_of_columns(rows)
    if isinstance(rows, Iterator | str) or not isinstance(rows, Iterable):
        raise DataError(f"The data is a {type(rows).__name__}. {_ACCEPTED}")
    # Under another format, a `datasets.Dataset` yields a frame or tensors for each row.
    return map(_without_nulls, rows.with_format(None)) if hasattr(rows, "with_format") else rows


def write_rows(rows: object, path: Path) -> None:
    """Write any data that `records_of` takes as JSON Lines that give the same examples."""
    with path.open("w", encoding="utf-8") as file:
        for row in read_python_rows(records_of(rows), IN_MEMORY):
            file.write(dump_json(row.fields) + "\n")


def format_of(path: PurePath) -> str | None:
    return _FORMATS.get(uncompressed_name(path).suffix)


def uncompressed_name(path: PurePath) -> PurePath:
    """The file's name in lower case, without a compression ending."""
    name = PurePath(path.name.lower())
    return name.with_suffix("") if name.suffix in COMPRESSIONS else name


def progress_bar(name: str, **counting: Any) -> tqdm:
    """Shown in a terminal or notebook, once the work has taken a second."""
    disable = False if "ipykernel" in sys.modules else None
    return tqdm(desc=f"Preparing {name}", unit_scale=True, delay=1, leave=False, disable=disable, **counting)


def _cells(column: Any) -> Iterable[Any]:
    """A frame's column, with numbers as they were typed. pandas turns integers into floats beside a missing value."""
    if column.dtype.kind != "f":
        return column
    numbers = column.to_numpy(dtype=getattr(column.dtype, "numpy_dtype", None), na_value=np.nan)
    are_integers = column.hasnans and (column.dropna() % 1 == 0).all()
    return (
        WrittenFloat(np.format_float_positional(number, trim="-" if are_integers else "0"))
        if number == 0 or 1e-16 < abs(float(number)) < 1e16
        else number
        for number in numbers
    )


def _records_of_columns(data: Mapping[str, Any]) -> list[dict[str, Any]]:
    if "train" in data or any(hasattr(value, "with_format") for value in data.values()):
        raise DataError(f"The data holds the splits {list(data)}. Pass one, such as `data[{next(iter(data))!r}]`.")
    columns = {
        name: list(column) if isinstance(column, Iterable) and not isinstance(column, str | dict) else column
        for name, column in data.items()
    }
    if not (records := transposed(columns)):
        raise DataError(f"The data is a dict, but {list(data)!r:.200} are not columns of one length. {_ACCEPTED}")
    return records


def _without_nulls(record: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each object in a column the keys of all the others, as nulls, which would enter tool calls."""

    def prune(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: prune(item) for key, item in value.items() if item is not None}
        return [prune(item) for item in value] if isinstance(value, list) else value

    return {column: prune(value) for column, value in record.items()}


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.floating):  # Widened directly, a float32 0.1 would gain digits.
        return float(str(value))
    if hasattr(value, "tolist"):
        return value.tolist()
    # Images and pandas' markers for a missing value are not text. Dates and decimals are.
    return None if isinstance(value, bytes) or type(value).__name__ in ("NAType", "NaTType") else str(value)


def _decoded(file: IO[bytes], encoding: str | None) -> TextIO:
    start = file.read(4)
    file.seek(0)
    marked = next((name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), None)
    return io.TextIOWrapper(file, encoding=marked or encoding or "utf-8", errors="surrogateescape")


def _read_text(file: TextIO, path: Path, is_schema: SchemaTest, bare_text: bool) -> Iterator[Row]:
    name, kind = str(path), format_of(path)
    try:
        if uncompressed_name(path).suffix == ".txt":  # Programs give that ending to rows too.
            kind = _format_of_txt(file, name, is_schema, bare_text)
            file.seek(0)
        if kind == "json":
            yield from read_json_rows(file, name, is_schema, bare_text)
        elif kind != "text":
            yield from read_table_rows(file, name, "\t" if kind == "tsv" else ",", is_schema, whole=bare_text)
        elif bare_text:
            for number, line in enumerate(read_lines(file, name), start=1):
                yield Row(f"{name}, line {number}", {BARE_TEXT: line.removesuffix("\n")})
        else:
            yield from _read_document(file, name)
    except UnicodeError:  # `surrogateescape` covers only the bytes above 127.
        raise not_decoded(name, file.encoding) from None


def _format_of_txt(file: TextIO, name: str, is_schema: SchemaTest, bare_text: bool) -> str:
    line = next((line for line in read_lines(file, name) if line.strip()), "")
    with suppress(ValueError, RecursionError):
        if line.startswith("{") and is_schema(tuple(json.loads(line))):
            return "json"
    return "tsv" if is_table(file, name, is_schema, refuse_doubt=not bare_text) else "text"


def _read_document(file: TextIO, name: str) -> Iterator[Row]:
    """A text file is one row. A very long one becomes several, since tokenising takes many times the text's size."""
    lines: list[str] = []
    first_line, size = 1, 0
    for number, line in enumerate(read_lines(file, name), start=1):
        if size > DOCUMENT_CHARACTERS:
            yield Row(f"{name}, line {first_line}", {"text": "".join(lines)})
            lines, first_line, size = [], number, 0
        lines.append(line)
        size += len(line)
    yield Row(f"{name}, line {first_line}", {"text": "".join(lines).rstrip()})


def _arrow_records(file: IO[bytes], name: str, kind: str) -> Iterator[dict[str, Any]]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise DataError(f"Reading {name} needs the extra litlora[parquet]. Get it with: pip install pyarrow") from None
    try:
        if kind == "arrow":
            batches = pyarrow.ipc.open_stream(file)
        else:
            # Without a buffer, pyarrow reads a whole row group at once, and that can be the whole file.
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            batches = table.iter_batches(batch_size=_ARROW_ROWS, use_threads=False)
        for batch in batches:
            if pyarrow.float32() in batch.schema.types:  # By way of text, or 0.1 would gain digits.
                columns = [c.cast("string").cast("float64") if c.type == "float32" else c for c in batch.columns]
                batch = pyarrow.record_batch(columns, names=batch.schema.names)
            for start in range(0, len(batch), _ARROW_ROWS):
                yield from map(_without_nulls, batch.slice(start, _ARROW_ROWS).to_pylist())
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        what = "an Arrow stream, as `save_to_disk` writes" if kind == "arrow" else "Parquet"
        raise DataError(f"Can't read {name} as {what}: {error}. Export or download it again.") from None
