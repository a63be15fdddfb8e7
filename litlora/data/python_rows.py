"""Rows that arrive as Python objects. They pass through JSON, so that they mean what they would in a file."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from litlora.checkpoint.json_text import TOO_DEEP, parse_json
from litlora.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, Row, as_fields, transposed
from litlora.errors import DataError

IN_MEMORY = "The data"
_ACCEPTED = "Pass a list of dicts, a dict of columns, a pandas frame or a `datasets.Dataset`."


def write_rows(rows: object, path: Path) -> None:
    """Write any data that `records_of` takes as JSON Lines that give the same examples."""
    with path.open("w", encoding="utf-8") as file:
        for row in read_python_rows(records_of(rows), IN_MEMORY):
            file.write(json.dumps(row.fields, ensure_ascii=False) + "\n")


def records_of(rows: Any) -> Iterable[Any]:
    if hasattr(rows, "itertuples"):
        records = rows.itertuples(index=False, name=None)
        return (dict(zip(map(str, rows.columns), record, strict=True)) for record in records)
    if isinstance(rows, Mapping):
        return _records_of_columns(rows)
    if isinstance(rows, Iterator | str) or not isinstance(rows, Iterable):
        raise DataError(f"The data is a {type(rows).__name__}. {_ACCEPTED}")
    # Under another format, a `datasets.Dataset` yields a frame or tensors for each row.
    return map(without_nulls, rows.with_format(None)) if hasattr(rows, "with_format") else rows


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


def without_nulls(record: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each object in a column the keys of all the others, as nulls, which would enter tool calls."""

    def prune(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: prune(item) for key, item in value.items() if item is not None}
        return [prune(item) for item in value] if isinstance(value, list) else value

    return {column: prune(value) for column, value in record.items()}


def read_python_rows(records: Iterable[Any], name: str) -> Iterator[Row]:
    for number, record in enumerate(map(as_fields, records), start=1):
        place = f"{name}, row {number}"
        try:
            if not isinstance(record, Mapping):
                raise DataError(f'A row should be a dict such as {{"text": "..."}}, not a {type(record).__name__}.')
            text = json.dumps(record, default=_as_json, ensure_ascii=False)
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


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    # Images and pandas' markers for a missing value are not text. Dates and decimals are.
    return None if isinstance(value, bytes) or type(value).__name__ in ("NAType", "NaTType") else str(value)
