"""Rows with a chosen and a rejected answer, or with one answer that is labelled good or bad."""

import os
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from litlora.chat_format.dialects import Fields, simplified
from litlora.chat_format.masks import as_flag
from litlora.data.conversations import Conversation, Document, NothingToTrain, is_empty
from litlora.data.masks import rejects_row
from litlora.data.objective_rows import (
    Content,
    ObjectiveRows,
    RowContent,
    among,
    choices_of,
    only_last_answer,
    turns_of,
    without,
    without_last_answer,
)
from litlora.data.row_schema import normalise_row, value_at
from litlora.data.schema import CHOSEN, CONTEXT, EXTRAS, INPUT, MESSAGES, PROMPT, REJECTED, RESPONSE
from litlora.errors import DataError

IDENTICAL = "the chosen and the rejected answer are identical"
_OTHER_PROMPTS = "the chosen and the rejected answer don't follow the same prompt"
_GOOD_OR_BAD = frozenset({"label", "ktotag", "ktolabel", "desirable", "isdesirable"})
_RANKINGS = ({"contents", "completions"}, {"src", "response", "sort"})  # Gemini's and ERNIE's
_LAST_WORD = re.compile(r"\s*\S*\Z")


class PairRows(ObjectiveRows):
    def first(self, given: Fields) -> Fields:
        row = without(given, _GOOD_OR_BAD) if self._rejected_fields(given) else given
        chosen = [name for name in among(row, CHOSEN) if not is_empty(row[name])]
        if self._named_answer or not (chosen or (among(row, CHOSEN) and among(row, {"rejected"}))):
            return row
        return self._with_answer(row, row[chosen[0]] if chosen else None)

    def complete(self, given: Fields, first: Content, read: Callable[[Fields], Content]) -> RowContent:
        if (rejected := self._rejected(given)) is not None:
            return RowContent(_as_pair(first, read(rejected)), [1, 0])
        if self.fields_read:  # Earlier rows had one. Some exports leave a null field out.
            raise NothingToTrain("the rejected answer is empty")
        kto = " For answers that are labelled good or bad, use --objective kto." * bool(among(given, _GOOD_OR_BAD))
        raise DataError(
            f"The fields {list(given)!r:.300} have no rejected answer. Put it in `rejected`, or name its field with "
            f"--data.rejected_field.{kto}"
        )

    def explain(self, error: str, given: Fields) -> str:
        lacks_one = "Can't tell what to train on" in error and not self._rejected_fields(given)
        return error + " Name the rejected answer's with --data.rejected_field." * lacks_one

    @property
    def _named_answer(self) -> str | None:
        return self.options.response_field or self.options.text_field

    def _rejected_fields(self, given: Fields) -> list[str]:
        return [self.options.rejected_field] if self.options.rejected_field else _rejected_fields(given)

    def _rejected(self, given: Fields) -> Fields | None:
        """The row with its rejected answer in place of the chosen one."""
        if not (names := self._rejected_fields(given)):
            return _with_ranking_reversed(given)
        found = [(name, value) for name in names if not is_empty(value := value_at(given, name, "rejected_field"))]
        if not found:
            raise NothingToTrain("the rejected answer is empty")
        if len(found) > 1:
            raise DataError(f"{names} could each hold the rejected answer. Choose with --data.rejected_field.")
        (name, answer), row = (
            found[0],
            without(given, _GOOD_OR_BAD | EXTRAS["reasoning"]),
        )  # That led to the chosen one.
        self.fields_read[name] = "rejected answers"
        # A lone answer can't take the place of a whole conversation.
        if field := self._named_answer or (len(turns_of(answer)) > 1 and self.options.messages_field):
            return without(row, {simplified(field)}) | {field: answer}
        return self._with_answer(row, answer)

    def _with_answer(self, row: Fields, answer: Any) -> Fields:
        """Many files repeat the chosen answer in another field, such as `output`, or at the end of `messages`."""
        name, named = next(iter(among(row, CHOSEN)), "chosen"), self.options.messages_field
        is_whole = bool(turns := turns_of(answer)) and turns[0]["role"] != "assistant"
        others = CHOSEN | (RESPONSE - choices_of(row)) | (MESSAGES if is_whole and not named else frozenset())
        row = without_last_answer(without(row, others), named) | {name: answer}
        has_prompt = named or self.options.prompt_fields or among(row, PROMPT | INPUT | CONTEXT | MESSAGES)
        if has_prompt or turns or not isinstance(answer, str) or turns_of(normalise_row(row, self.options)[name]):
            return row
        self.fields_read[name] = "chosen texts"
        return {"text": answer}  # Each begins with the prompt.


class LabelledRows(PairRows):
    """A pair counts as a good and a bad answer."""

    def first(self, given: Fields) -> Fields:
        return super().first(without(given, _GOOD_OR_BAD))

    def complete(self, given: Fields, first: Content, read: Callable[[Fields], Content]) -> RowContent:
        names = [name for name in among(given, _GOOD_OR_BAD) if not is_empty(given[name])]
        has_pair = any(not is_empty(value_at(given, name, "rejected_field")) for name in self._rejected_fields(given))
        if has_pair or (not names and has_rejected_answer(given)):
            return super().complete(given, first, read)
        if not names and (self.fields_read or among(given, _GOOD_OR_BAD)):
            raise NothingToTrain("the label is empty")
        if len(names) != 1:
            raise DataError(
                "Each row needs one `label` that is true or false, or else a `rejected` answer. "
                f"This one has the fields {list(given)!r:.300}."
            )
        label, self.fields_read[names[0]] = given[names[0]], "labels"
        if not (rejects_row(label) or as_flag(label) or str(label).strip().lower() == "desirable"):
            raise DataError(
                f"{names[0]!r} is {label!r:.60}. Use true or 1 for a good answer, and false or 0 for a bad."
            )
        if isinstance(first, Document):
            if not first.answer_start:
                raise DataError("The row is plain text. Say where its answer begins with --data.response_marker.")
        elif any(message["role"] == "assistant" for message in first.messages[first.answers[-1] + 1 :]):
            raise NothingToTrain("the labelled answer is empty or masked")
        else:
            first = only_last_answer(first)
        return RowContent([first], [int(not rejects_row(label))])


def has_rejected_answer(fields: Fields) -> bool:
    names, is_ranking = _by_names(tuple(fields))
    return is_ranking or bool(names and _rejected_fields(fields))


def _rejected_fields(fields: Fields) -> list[str]:
    """A flag of that name says whether the row was rejected."""
    return [name for name in _by_names(tuple(fields))[0] if str(fields[name])[:6].lower() not in ("true", "false")]


@lru_cache(maxsize=1024)
def _by_names(columns: tuple[str, ...]) -> tuple[list[str], bool]:
    return among(columns, REJECTED), any(set(map(simplified, columns)) >= ranking for ranking in _RANKINGS)


def _with_ranking_reversed(row: Fields) -> Fields | None:
    """Some forms list several answers with their ranks, of which the best is read. Then it is the worst."""
    if not _by_names(tuple(row))[1]:
        return None
    name = (among(row, {"sort"}) or among(row, {"completions"}))[0]
    try:
        ranks = [each | {"score": -each["score"]} if isinstance(each, dict) else -each for each in row[name]]
    except (TypeError, KeyError):
        return None
    return row | {name: ranks}


def _as_pair(chosen: Content, rejected: Content) -> list[Content]:
    """Only the answers from the first difference on are judged. What comes before is their prompt."""
    if chosen[0] == rejected[0]:
        raise NothingToTrain(IDENTICAL)
    if isinstance(chosen, Document) and isinstance(rejected, Document):
        common = os.path.commonprefix([chosen.text, rejected.text])  # noqa: RUF071 (these are not paths)
        start = chosen.answer_start or len(common) - len(_LAST_WORD.findall(common[-200:])[0])
        if not 0 < start <= len(common) or rejected.answer_start != chosen.answer_start:
            raise NothingToTrain(_OTHER_PROMPTS)
        return [side._replace(answer_start=start) for side in (chosen, rejected)]
    if not (isinstance(chosen, Conversation) and isinstance(rejected, Conversation)):
        raise NothingToTrain(_OTHER_PROMPTS)
    both = enumerate(zip(chosen.messages, rejected.messages, strict=False))
    first = next((index for index, (one, other) in both if one != other), None)
    if first is None or first not in chosen.answers or first not in rejected.answers:
        raise NothingToTrain(_OTHER_PROMPTS)
    return [side._replace(answers=[index for index in side.answers if index >= first]) for side in (chosen, rejected)]
