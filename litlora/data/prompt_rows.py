"""Rows whose answers are to be sampled: their prompts, and what rewards may compare an answer with."""

import json
from collections.abc import Callable
from typing import Any

from litlora.chat_format.dialects import Fields, simplified
from litlora.chat_format.json_text import as_text, parse_if_json
from litlora.data.conversations import Document, is_empty, listed_turns
from litlora.data.examples import digest
from litlora.data.objective_rows import (
    Content,
    ObjectiveRows,
    RewardRow,
    RowContent,
    among,
    choices_of,
    conversation_fields,
    only_last_answer,
    turns_of,
    without,
    without_last_answer,
)
from litlora.data.row_schema import normalise_row, value_at
from litlora.data.schema import CHOSEN, CONTEXT, EXTRAS, INPUT, LABELS, MESSAGES, PROMPT, RESPONSE, TEXT, VERDICT

_STAND_IN = "?"  # A row needs an answer to be recognised and rendered.
# Where a prompt's own answer is looked for, in this order
_EXPECTED = ({"groundtruth", "referenceanswer"}, {"answer", "finalanswer"}, RESPONSE, CHOSEN, LABELS | {"expected"})
_NOT_OF_A_PROMPT = RESPONSE | CHOSEN | VERDICT | LABELS | EXTRAS["reasoning"]
_BESIDE_TURNS = EXTRAS["system"] | EXTRAS["tools"] | EXTRAS["template_kwargs"]


class PromptRows(ObjectiveRows):
    def first(self, given: Fields) -> Fields:
        options, fields = self.options, normalise_row(given, self.options)
        if all(map(is_empty, fields.values())):
            return fields
        if text := self._text_field(fields):
            return fields if is_empty(fields.get(text)) else {text: as_text(fields[text]) + _STAND_IN}
        stand_in = {options.response_field or "response": _STAND_IN}
        if name := self._turns_field(fields):  # As in TRL, they are all of the prompt.
            turns = turns_of(fields[name])
            asked = turns[:-1] if turns[-1]["role"] == "assistant" else turns
            return {each: fields[each] for each in among(fields, _BESIDE_TURNS)} | {name: asked} | stand_in
        row = without(fields, _NOT_OF_A_PROMPT - self._named - choices_of(fields))
        if not (self._named or options.messages_field):
            row = _with_one_prompt(row, next(filter(None, (turns_of(fields[n]) for n in among(fields, CHOSEN))), []))
        return without_last_answer(row, options.messages_field) | stand_in

    def complete(self, given: Fields, first: Content, read: Callable[[Fields], Content]) -> RowContent:
        fields, prefill = normalise_row(given, self.options), ""
        expected = self._expected(fields)
        if isinstance(first, Document):
            text = first.text.removesuffix(_STAND_IN)
            prompt: Any = text[: first.answer_start or None]
            expected = text[len(prompt) :].strip() or expected
            asked = prompt.removesuffix(" ")  # A last space belongs to the answer's first token.
            first = Document(asked + _STAND_IN, len(asked))
        else:
            first = only_last_answer(first)
            prompt = [{"role": turn["role"], "content": turn["content"]} for turn in first.messages[:-1]]
            if name := self._turns_field(fields):
                prompt, prefill = listed_turns(fields[name]), _answer_text(fields[name])
            elif not any(map(turns_of, self.first(given).values())):
                prompt = prompt[-1]["content"]
        # The rewards read these fields, so a run must not resume with others.
        content = digest(json.dumps(given, default=lambda value: type(value).__name__).encode())
        return RowContent([first], [content], RewardRow(prompt, expected, given), prefill)

    def explain(self, error: str, given: Fields) -> str:
        return error if "response" in given else error.replace(", 'response'", "")

    @property
    def _named(self) -> set[str]:
        return set(map(simplified, self.options.prompt_fields))

    def _turns_field(self, fields: Fields) -> str | None:
        """A prompt that is a list of turns. If the assistant's is the last, the answer goes on from it."""
        names = [] if self.options.messages_field or len(self._named) > 1 else among(fields, self._named or {"prompt"})
        return next((name for name in names if turns_of(fields[name])), None)

    def _text_field(self, fields: Fields) -> str | None:
        options = self.options
        if options.text_field:
            return next(iter(among(fields, {simplified(options.text_field)})), options.text_field)
        is_named = options.prompt_fields or options.messages_field or options.response_field
        has_other = among(fields, PROMPT | MESSAGES | INPUT | CONTEXT | CHOSEN | EXTRAS["system"])
        return (
            None if is_named or (has_other and not options.response_marker) else next(iter(among(fields, TEXT)), None)
        )

    def _expected(self, fields: Fields) -> str:
        if named := self.options.response_field:
            self.fields_read[named] = "expected answers"
            return _answer_text(value_at(fields, named, "response_field"))
        for name in among(fields, {"rewardmodel"}):  # As verl has it
            fields = fields | grading if isinstance(grading := parse_if_json(fields[name]), dict) else fields
        for names in _EXPECTED:
            for name in among(fields, names - self._named - choices_of(fields)):
                if not is_empty(fields[name]):
                    self.fields_read[name] = "expected answers"
                    return _answer_text(fields[name])
        conversations = () if self._turns_field(fields) else conversation_fields(fields, self.options.messages_field)
        return next((_answer_text(fields[name]) for name in conversations if turns_of(fields[name])), "")


def _with_one_prompt(row: Fields, chosen: list[Any]) -> Fields:
    """A `prompt` is often made from a field that is still there. A pair may have its prompt only in `chosen`."""
    if len(chosen) > 1 and not among(row, MESSAGES):
        row = row | {"messages": chosen}
    for prompt in among(row, {"prompt"}):
        made_from = [name for name in among(row, PROMPT - {"prompt"}) if str(row[name] or "") in str(row[prompt])]
        row = without(row, set(map(simplified, made_from)))
    return row


def _answer_text(value: Any) -> str:
    if turns := turns_of(value):
        return str(turns[-1]["content"]) if turns[-1]["role"] == "assistant" else ""
    value = value[0] if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str) else value
    return "" if is_empty(value) else str(as_text(value))
