"""Rows for objectives other than supervised training: pairs, labelled answers, and prompts for rewards to judge.

Each answer is rewritten as an ordinary row, so that every form of prompt and conversation is read in the usual way.
"""

import json
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from litlora.chat_format.dialects import Fields, simplified
from litlora.chat_format.json_text import as_text, parse_if_json
from litlora.chat_format.masks import as_flag
from litlora.chat_format.messages import is_turn_list, read_messages
from litlora.data.conversations import Conversation, Document, NothingToTrain, is_empty, listed_turns
from litlora.data.examples import DataKind, digest
from litlora.data.masks import rejects_row
from litlora.data.row_schema import normalise_row, value_at
from litlora.data.schema import CHOSEN, EXTRAS, LABELS, LETTERS, MESSAGES, PROMPT, REJECTED, RESPONSE, TEXT, VERDICT
from litlora.errors import DataError
from litlora.options.data import DataOptions

Content = Conversation | Document
IDENTICAL = "the chosen and the rejected answer are identical"
_STAND_IN = "?"  # A row needs an answer to be recognised and rendered.
_GOOD_OR_BAD = frozenset({"label", "ktotag", "ktolabel", "desirable", "isdesirable"})
_RANKINGS = ({"contents", "completions"}, {"src", "response", "sort"})  # Gemini's and ERNIE's
# Where a prompt's own answer is looked for, in this order
_EXPECTED = ({"groundtruth"}, {"answer", "finalanswer"}, RESPONSE, CHOSEN, LABELS | {"reference", "expected"})
_NOT_OF_A_PROMPT = RESPONSE | CHOSEN | VERDICT | LABELS | EXTRAS["reasoning"]


class RewardRow(NamedTuple):
    """What reward functions are told of a row."""

    prompt: Any  # Text, or a list of messages
    expected: str  # The data's own answer, if it has one
    fields: Fields


class RowContent(NamedTuple):
    contents: list[Content]
    values: list[int]  # For `Examples.values`. Empty in supervised training
    for_rewards: RewardRow | None = None


class ObjectiveRows:
    """`first` gives the row whose schema is recognised and reported. `complete` reads the rest of the given one."""

    def __init__(self, kind: DataKind, options: DataOptions) -> None:
        self._kind, self._options = kind, options
        self.fields_read: dict[str, str] = {}  # Beside the schema's, with what each holds

    def first(self, given: Fields) -> Fields:
        if self._kind == "answers" or all(map(is_empty, given.values())):
            return given
        if self._kind == "prompts":
            return self._with_stand_in(normalise_row(given, self._options))
        labels = _among(given, _GOOD_OR_BAD) if self._kind == "labelled" else []
        row = {name: value for name, value in given.items() if name not in labels}
        chosen = [name for name in _among(row, CHOSEN) if not is_empty(row[name])]
        return _with_answer(row, row[chosen[0]]) if chosen and not self._named_answer else row

    def complete(self, given: Fields, first: Content, read: Callable[[Fields], Content]) -> RowContent:
        if self._kind == "answers":
            return RowContent([first], [])
        if self._kind == "prompts":
            return self._prompt(given, first)
        if isinstance(first, Document) and not first.answer_start:
            raise DataError("The row is plain text, with no answer to judge. Give --data.response_marker, or fields.")
        has_label = self._kind == "labelled" and any(not is_empty(given[name]) for name in _among(given, _GOOD_OR_BAD))
        if not has_label and (rejected := self._rejected(given)) is not None:
            return RowContent(_as_pair(first, read(rejected)), [1, 0])
        if self._kind == "labelled":
            last = first._replace(answers=first.answers[-1:]) if isinstance(first, Conversation) else first
            return RowContent([last], [self._is_desirable(given)])
        kto = " For answers that are labelled good or bad, use --objective kto." * bool(_among(given, _GOOD_OR_BAD))
        raise DataError(
            f"The fields {list(given)!r:.300} have no rejected answer. Put it in `rejected`, or name its field with "
            f"--data.rejected_field.{kto}"
        )

    @property
    def _named_answer(self) -> str | None:
        return self._options.response_field or self._options.text_field

    def _rejected(self, given: Fields) -> Fields | None:
        """The row with its rejected answer in place of the chosen one."""
        named, row = self._options.rejected_field, self.first(given)
        names = [named] if named else _among(given, REJECTED)
        if not names:
            return _with_ranking_reversed(row)
        found = [(name, value) for name in names if not is_empty(value := value_at(given, name, "rejected_field"))]
        if not found:
            raise NothingToTrain("the rejected answer is empty")
        if len(found) > 1:
            raise DataError(f"{names} could each hold the rejected answer. Choose with --data.rejected_field.")
        name, answer = found[0]
        self.fields_read[name] = "rejected answers"
        if not (field := self._named_answer or self._options.messages_field) or not self._can_replace(answer):
            return _with_answer(row, answer, self._options.messages_field)
        return {key: value for key, value in row.items() if simplified(key) != simplified(field)} | {field: answer}

    def _can_replace(self, answer: Any) -> bool:
        """Whether it can take the named field's place. A lone answer can't take that of a whole conversation."""
        return bool(self._named_answer) or (is_turn_list(turns := listed_turns(answer)) and len(turns) > 1)

    def _is_desirable(self, given: Fields) -> int:
        names = [name for name in _among(given, _GOOD_OR_BAD) if not is_empty(given[name])]
        if len(names) != 1:
            raise DataError(
                f"Each row needs one `label` that is true or false, or else a `rejected` answer. This one has the "
                f"fields {[name for name in given if not is_empty(given[name])]!r:.300}."
            )
        label, self.fields_read[names[0]] = given[names[0]], "labels"
        if not (rejects_row(label) or as_flag(label) or str(label).strip().lower() == "desirable"):
            raise DataError(
                f"{names[0]!r} is {label!r:.60}. Use true or 1 for a good answer, and false or 0 for a bad."
            )
        return int(not rejects_row(label))

    def _with_stand_in(self, fields: Fields) -> Fields:
        options = self._options
        if text := self._text_field(fields):
            return fields if is_empty(fields.get(text)) else {text: as_text(fields[text]) + _STAND_IN}
        named = {simplified(name) for name in options.prompt_fields}
        dropped = _NOT_OF_A_PROMPT - named - (LETTERS if _among(fields, {"b"}) else set())
        if not (named or options.messages_field) and not is_empty(fields.get("prompt")):  # As in TRL, it is the prompt.
            others = set(map(simplified, fields)) if is_turn_list(listed_turns(fields["prompt"])) else PROMPT | MESSAGES
            dropped |= others - {"prompt"} - EXTRAS["system"] - EXTRAS["tools"] - EXTRAS["template_kwargs"]
        row = _without_last_answer(_without(fields, dropped), options.messages_field)
        return row | {options.response_field or "response": _STAND_IN}

    def _text_field(self, fields: Fields) -> str | None:
        options = self._options
        if options.text_field:
            return next(iter(_among(fields, {simplified(options.text_field)})), options.text_field)
        has_other = options.prompt_fields or options.messages_field or _among(fields, PROMPT | MESSAGES)
        return None if has_other and not options.response_marker else next(iter(_among(fields, TEXT)), None)

    def _prompt(self, given: Fields, first: Content) -> RowContent:
        fields = normalise_row(given, self._options)
        expected = self._expected(fields)
        if isinstance(first, Document):
            text = first.text.removesuffix(_STAND_IN)
            prompt: Any = text[: first.answer_start or None]
            expected = text[len(prompt) :].strip() or expected
            # A last space belongs to the answer's first token.
            first = Document(prompt.removesuffix(" ") + _STAND_IN, len(prompt.removesuffix(" ")))
        else:
            first = first._replace(answers=first.answers[-1:])
            turns = [{"role": turn["role"], "content": turn["content"]} for turn in first.messages[:-1]]
            has_turns = any(is_turn_list(listed_turns(value)) for value in self._with_stand_in(fields).values())
            prompt = listed_turns(fields.get("prompt")) or (turns if has_turns else turns[-1]["content"])
        # The rewards read these fields, so a run must not resume with others.
        content = digest(json.dumps(given, default=lambda value: type(value).__name__).encode())
        return RowContent([first], [content], RewardRow(prompt, expected, given))

    def _expected(self, fields: Fields) -> str:
        if named := self._options.response_field:
            self.fields_read[named] = "expected answers"
            return _last_text(value_at(fields, named, "response_field"))
        if isinstance(grading := parse_if_json(fields.get("reward_model")), dict):  # As verl has it
            fields = fields | grading
        taken = {simplified(name) for name in self._options.prompt_fields} | (LETTERS if "b" in fields else set())
        for names in _EXPECTED:
            for name in _among(fields, names - taken):
                if not is_empty(fields[name]):
                    self.fields_read[name] = "expected answers"
                    return _last_text(fields[name])
        turns = (listed_turns(fields[name]) for name in _conversations(fields, self._options.messages_field))
        return next((_last_text(each) for each in turns if is_turn_list(each)), "")


@lru_cache(maxsize=1024)
def has_rejected_answer(columns: tuple[str, ...]) -> bool:
    names = set(map(simplified, columns))
    return not names.isdisjoint(REJECTED) or any(names >= ranking for ranking in _RANKINGS)


def _among(fields: Iterable[str], names: set[str] | frozenset[str]) -> list[str]:
    return [name for name in fields if simplified(name) in names]


def _without(fields: Fields, names: set[str] | frozenset[str]) -> Fields:
    return {name: value for name, value in fields.items() if simplified(name) not in names}


def _conversations(fields: Fields, named: str | None) -> list[str]:
    return _among(fields, {simplified(named)} if named else MESSAGES | {"contents"})


def _last_text(value: Any) -> str:
    if not is_turn_list(turns := listed_turns(value)):
        return "" if is_empty(value) else str(as_text(value))
    last = read_messages(turns)[-1]
    return str(last["content"]) if last["role"] == "assistant" else ""


def _without_last_answer(fields: Fields, named: str | None) -> Fields:
    for name in _conversations(fields, named):
        if is_turn_list(turns := listed_turns(fields[name])) and read_messages(turns)[-1]["role"] == "assistant":
            fields = fields | {name: read_messages(turns)[:-1]}
    return fields


def _with_answer(row: Fields, answer: Any, named: str | None = None) -> Fields:
    """Many files repeat the chosen answer in another field, such as `output`, or at the end of `messages`."""
    name = next(iter(_among(row, CHOSEN)), "chosen")
    others = (RESPONSE - LETTERS if _among(row, {"b"}) else RESPONSE) | CHOSEN
    is_whole = is_turn_list(turns := listed_turns(answer)) and read_messages(turns)[0]["role"] != "assistant"
    if is_whole and not named:
        others |= MESSAGES
    return _without_last_answer(_without(row, others), named) | {name: answer}


def _with_ranking_reversed(row: Fields) -> Fields | None:
    """Some forms list several answers with their ranks, of which the best is read. Then it is the worst."""
    spelt = {simplified(name): name for name in row}
    if not any(spelt.keys() >= ranking for ranking in _RANKINGS):
        return None
    name = spelt.get("sort") or spelt["completions"]
    try:
        return row | {
            name: [each | {"score": -each["score"]} if isinstance(each, dict) else -each for each in row[name]]
        }
    except (TypeError, KeyError):
        return None


def _as_pair(chosen: Content, rejected: Content) -> list[Content]:
    """Only the answers from the first difference on are judged. What comes before is their prompt."""
    if isinstance(chosen, Document) or isinstance(rejected, Document):
        return [chosen, rejected]
    sides = chosen, rejected
    start = next(
        (i for i, both in enumerate(zip(chosen.messages, rejected.messages, strict=False)) if both[0] != both[1]), None
    )
    if chosen.messages == rejected.messages:
        raise NothingToTrain(IDENTICAL)
    if start is None or any(start not in side.answers for side in sides):
        raise NothingToTrain("the chosen and the rejected conversation don't answer the same prompt")
    return [side._replace(answers=[index for index in side.answers if index >= start]) for side in sides]
