"""The schema of one row, where its values or the other rows decide what its field names leave open."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from litlora.chat_format.dialects import Fields, Moved, reshaped, simplified
from litlora.chat_format.json_text import parse_if_json
from litlora.chat_format.messages import is_turn_list
from litlora.data.conversations import NothingToTrain, conversation_turns, is_empty
from litlora.data.masks import UNDESIRABLE, holds_classes, may_be_class, rejects_row
from litlora.data.schema import REFERENCE, Recognizer, RowSchema
from litlora.errors import DataError
from litlora.options.data import DataOptions

_MAX_KNOWN = 1024
_ABSENT = object()


def normalise_row(fields: Fields, options: DataOptions) -> Fields:
    """Bring the nested fields that options name to the top, and translate another tool's row to our names."""
    named = _named_fields(options)
    if named and (dotted := [name for name in named if "." in name and name not in fields]):
        fields = _with_nested(fields, dotted, named)
    if options.text_field or not (changes := reshaped("rows", fields)):
        return fields
    fields, spelt = dict(fields), {simplified(name): name for name in fields}
    for simple, value in changes.items():
        name = spelt.get(simple, simple)
        if isinstance(value, Moved):
            new_name, value = value
            if simple not in map(simplified, named) and fields.get(spelt.get(new_name, "")) is None:
                del fields[name]
                name = spelt.get(new_name, new_name)
        if value is None:
            fields.pop(name, None)
        else:
            fields[name] = value
    return fields


def value_at(fields: Fields, name: str, option: str) -> Any:
    """Of a field that an option names, perhaps with dots."""
    if (value := fields[name] if name in fields else _look_up(fields, name)) is _ABSENT:
        raise DataError(f"--data.{option} is {name!r}, but the fields are {list(fields)!r:.300}. Name one of them.")
    return value


def _named_fields(options: DataOptions) -> list[str]:
    others = (options.response_field, options.messages_field, options.text_field)
    return [*options.prompt_fields, *filter(None, others)]


def _with_nested(fields: Fields, dotted: list[str], named: list[str]) -> Fields:
    """A field that holds a named one is replaced by it, or it might be recognised as another part."""
    found = {name: value for name in dotted if (value := _look_up(fields, name)) is not _ABSENT}
    holders = {simplified(name.partition(".")[0]) for name in found} - set(map(simplified, named))
    return {name: value for name, value in fields.items() if simplified(name) not in holders} | found


def _look_up(value: Any, path: str) -> Any:
    """A number picks from a list. Where a list is too short or an object is null, the field is null."""
    for step in path.split("."):
        value = parse_if_json(value)
        if isinstance(value, dict):
            key = step if step in value else next((key for key in value if simplified(key) == simplified(step)), None)
            if key is None:
                return _ABSENT
            value = value[key]
        elif isinstance(value, list) and step.removeprefix("-").isdecimal():
            value = value[int(step)] if -len(value) <= int(step) < len(value) else None
        elif value is not None:
            return _ABSENT
    return value


class RowSchemas:
    """Gives each row of one dataset its schema."""

    def __init__(
        self, recognizer: Recognizer, first_rows: list[Fields], reread: Callable[[], Iterable[Fields]]
    ) -> None:
        """`first_rows` show what a complete row has, in case the very first one lacks a field."""
        self._recognizer, self._first_rows, self._reread = recognizer, first_rows, reread
        self._known: dict[tuple[str, ...], RowSchema] = {}
        self._holds_classes: dict[str, bool] = {}  # By field
        self._in_file: dict[tuple[str, ...], RowSchema] = {}  # Those of `_known` that have a label, in this file

    def start_file(self, first_rows: list[Fields]) -> None:
        self._in_file = {}
        for fields in first_rows:
            with suppress(DataError):
                self._by_names(tuple(fields))

    def of(self, fields: Fields) -> RowSchema:
        if all(map(is_empty, fields.values())):
            raise NothingToTrain("the row is empty")
        options, schema = self._recognizer.options, self._by_names(tuple(fields))
        if all(is_empty(fields.get(name)) for name in schema.main_fields):
            # A table that joins two schemas gives each row the other's columns as nulls.
            with suppress(DataError):
                other = self._recognizer.schema_of(tuple(name for name in fields if not is_empty(fields[name])))
                schema = schema if other.is_labelled else other
        for name in schema.verdicts:
            if rejects_row(fields.get(name)) and self._is_verdict(name, fields[name], schema):
                raise NothingToTrain(UNDESIRABLE)
        schema = _resolve_by_values(schema, fields, prompt_is_named=bool(options.prompt_fields))
        if schema.response and not options.response_field:
            self._refuse_reference(schema, fields)
        return schema

    def _by_names(self, columns: tuple[str, ...]) -> RowSchema:
        try:
            schema = self._recognizer.schema_of(columns)
        except DataError:
            # Some exports leave a null field out. A row with a field of its own is more likely misspelt.
            for complete, schema in self._known.items():
                if set(columns) < set(complete) and not set(columns).isdisjoint(schema.main_fields):
                    return schema
            raise
        if schema.is_labelled or (schema.text and not self._recognizer.options.text_field):
            # A row that has lost its label is not plain text, and KTO's row that has lost its answer has no class.
            for usual in self._in_file.values():
                if usual.is_labelled != schema.is_labelled and usual.main_fields[0] == schema.main_fields[0]:
                    return usual
        if len(self._known) < _MAX_KNOWN:
            self._known[columns] = schema
            if schema.is_labelled or schema.verdicts:
                self._in_file[columns] = schema
        return schema

    def _is_verdict(self, name: str, value: Any, schema: RowSchema) -> bool:
        """Only the rest of the column can tell a 0 that rejects an answer from class 0, so it is read ahead, once."""
        if (chosen := self._recognizer.options.skip_by_label) is not None:
            return chosen
        if not may_be_class(name, value):
            return True
        if name not in self._holds_classes:
            answers = str(schema.response or schema.messages)
            rows = (row for row in self._reread() if not is_empty(row.get(name)))
            column = ((row[name], _last_answer(row.get(answers))) for row in rows)
            self._holds_classes[name] = holds_classes(name, answers, column)
        return not self._holds_classes[name]

    def _refuse_reference(self, schema: RowSchema, fields: Fields) -> None:
        """Data for reinforcement learning puts a prompt's turns beside a value for a grader, such as the result."""
        if schema.messages is None and not is_turn_list(fields.get(schema.prompt[0])):
            return
        name = str(schema.response)
        value, simple = fields.get(name), simplified(name)
        is_reference = simple in REFERENCE
        if simple in ("answer", "ans") and _is_one_word(value):
            answers = [row[name] for row in self._first_rows if not is_empty(row.get(name))] or [value]
            is_reference = 2 * sum(map(_is_one_word, answers)) > len(answers)
        if is_reference and not (is_empty(value) or is_turn_list(value)):
            raise DataError(
                f"The turns end in a prompt, and {name!r} looks like a grader's reference, so the row has no answer to "
                "train on. Add the assistant's turn or, if the model should write just that, give "
                f"--data.response_field {name}."
            )


def _last_answer(value: Any) -> str:
    value = parse_if_json(value)
    return str(value[-1] if is_turn_list(value) else value)


def _is_one_word(value: Any) -> bool:
    return len(str(value).split()) == 1 and not str(value).endswith(".")


def _resolve_by_values(schema: RowSchema, fields: dict[str, Any], prompt_is_named: bool) -> RowSchema:
    """Decide the fields whose part depends on their value."""
    history = fields.get(schema.history) if schema.history else None
    if isinstance(history, str) and history.strip()[:1] not in ("", "["):  # Such as a patient's.
        schema = replace(
            schema, history=None, material=() if prompt_is_named else (*schema.material, str(schema.history))
        )
    if schema.material and leaves_out_material(schema, fields):
        raise DataError(
            f"The answer may depend on {list(schema.material)}, which would be left out of the prompt. Include that "
            f"with --data.prompt_field '[{', '.join(schema.prompt + schema.material)}]', or leave it out with "
            f"--data.prompt_field '[{', '.join(schema.prompt)}]'."
        )
    return _with_last_answer(schema, fields) if schema.replies else schema


def leaves_out_material(schema: RowSchema, fields: dict[str, Any]) -> bool:
    prompt = "\n".join(str(fields.get(name)) for name in schema.prompt)
    question = str(fields.get(schema.prompt[0])).strip()
    values = {name: str(fields[name]).strip() for name in schema.material if not is_empty(fields.get(name))}
    # Many files also hold the whole example as one text, or have the choices in the prompt already.
    is_text = isinstance(fields.get(schema.prompt[0]), str)
    return is_text and any(question not in value and value not in prompt for value in values.values())


def _with_last_answer(schema: RowSchema, fields: dict[str, Any]) -> RowSchema:
    """A conversation that stops short of its answer takes it from another field."""
    assert schema.messages is not None
    replies = [name for name in schema.replies if not is_empty(fields.get(name))]
    messages = conversation_turns(fields, schema.messages) if replies else []
    if not messages or messages[-1]["role"] == "assistant":
        return schema
    if len(replies) > 1:
        raise DataError(f"{replies} could each answer the conversation's last turn. Choose with --data.response_field.")
    return replace(schema, response=replies[0])
