"""The layout of one row, where its field names leave something for its values or the other rows to settle."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from litlora.data.conversations import NothingToTrain, conversation_turns, is_empty
from litlora.data.layouts import Layout, Recognizer
from litlora.errors import DataError

UNDESIRABLE = "the label is false, which marks an answer to avoid"
MAX_KNOWN = 1024


class RowLayouts:
    def __init__(self, recognizer: Recognizer, first_rows: Iterable[dict[str, Any]]) -> None:
        """`first_rows` show what a complete row has, in case the very first one lacks a field."""
        self.recognizer = recognizer
        self.known: dict[tuple[str, ...], Layout] = {}
        for fields in first_rows:
            with suppress(DataError):
                self._by_names(tuple(fields))

    def layout_of(self, fields: dict[str, Any]) -> Layout:
        if all(map(is_empty, fields.values())):
            raise NothingToTrain("the row is empty")
        layout = self._by_names(tuple(fields))
        if all(is_empty(fields.get(name)) for name in layout.main_fields):
            # A table that joins two layouts gives each row the other's columns as nulls.
            with suppress(DataError):
                layout = self.recognizer.layout_of(tuple(name for name in fields if not is_empty(fields[name])))
        return _settled(layout, fields)

    def _by_names(self, columns: tuple[str, ...]) -> Layout:
        try:
            layout = self.recognizer.layout_of(columns)
        except DataError:
            # Some exports leave a null field out. A row with a field of its own is more likely misspelt.
            for complete, layout in self.known.items():
                if set(columns) < set(complete) and not set(columns).isdisjoint(layout.main_fields):
                    return layout
            raise
        if len(self.known) < MAX_KNOWN:
            self.known[columns] = layout
        return layout


def _settled(layout: Layout, fields: dict[str, Any]) -> Layout:
    if layout.label and str(fields.get(layout.label)).lower() == "false":
        raise NothingToTrain(UNDESIRABLE)
    if layout.material:
        _check_material(layout, fields)
    history = fields.get(layout.history) if layout.history else None
    if isinstance(history, str) and history.strip()[:1] not in ("", "["):  # Such as a patient's.
        return replace(layout, history=None)
    return _with_last_answer(layout, fields) if layout.replies else layout


def _check_material(layout: Layout, fields: dict[str, Any]) -> None:
    prompt = "\n".join(str(fields.get(name)) for name in layout.prompt)
    question = str(fields.get(layout.prompt[0])).strip()
    values = {name: str(fields[name]).strip() for name in layout.material if not is_empty(fields.get(name))}
    # Many files also hold the whole example as one text, or have the choices in the prompt already.
    is_text = isinstance(fields.get(layout.prompt[0]), str)
    if is_text and any(question not in value and value not in prompt for value in values.values()):
        raise DataError(
            f"The answer may depend on {list(layout.material)}, which would be left out of the prompt. Include that "
            f"with --data.prompt_field '[{', '.join(layout.prompt + layout.material)}]', or leave it out with "
            f"--data.prompt_field '[{', '.join(layout.prompt)}]'."
        )


def _with_last_answer(layout: Layout, fields: dict[str, Any]) -> Layout:
    """A conversation that stops short of its answer takes it from another field."""
    assert layout.messages is not None
    replies = [name for name in layout.replies if not is_empty(fields.get(name))]
    messages = conversation_turns(fields, layout.messages) if replies else []
    if not messages or messages[-1]["role"] == "assistant":
        return layout
    if len(replies) > 1:
        raise DataError(f"{replies} could each answer the conversation's last turn. Choose with --data.response_field.")
    return replace(layout, response=replies[0])
