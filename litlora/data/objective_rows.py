"""What an objective reads from a row. `preference_rows.py` and `prompt_rows.py` have the kinds other than answers.

Each answer is rewritten as an ordinary row, so that every form of prompt and conversation is read in the usual way.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from litlora.chat_format.dialects import Fields, simplified
from litlora.chat_format.messages import Message, is_turn_list, read_messages
from litlora.data.conversations import Conversation, Document, listed_turns
from litlora.data.schema import LETTERS, MESSAGES
from litlora.options.data import DataOptions

Content = Conversation | Document


class RewardRow(NamedTuple):
    """What reward functions are told of a row."""

    prompt: Any  # Text, or a list of messages
    expected: str  # The data's own answer, if it has one
    fields: Fields


class RowContent(NamedTuple):
    contents: list[Content]
    values: list[int]  # For `Examples.values`. Empty in supervised training
    for_rewards: RewardRow | None = None
    prefill: str | None = None  # If answers are sampled: how the data has begun them, which is usually empty


class ObjectiveRows:
    """As it is, for supervised training."""

    def __init__(self, options: DataOptions) -> None:
        self.options = options
        self.fields_read: dict[str, str] = {}  # Beside the schema's, with what each holds

    def first(self, given: Fields) -> Fields:
        """The row whose schema is recognised and reported."""
        return given

    def complete(self, given: Fields, first: Content, read: Callable[[Fields], Content]) -> RowContent:
        """`first` is the content of that row, and `read` gives another's."""
        return RowContent([first], [])

    def explain(self, error: str, given: Fields) -> str:
        """An error about that row, in terms of the given one."""
        return error


def among(fields: Iterable[str], names: Collection[str]) -> list[str]:
    return [name for name in fields if simplified(name) in names]


def without(fields: Fields, names: Collection[str]) -> Fields:
    return {name: value for name, value in fields.items() if simplified(name) not in names}


def choices_of(fields: Fields) -> frozenset[str]:
    """Beside a `b`, an `a` is a choice and not an answer."""
    return LETTERS if among(fields, {"b"}) else frozenset()


def turns_of(value: Any) -> list[Message]:
    """Empty unless it is a list of turns."""
    return read_messages(turns) if is_turn_list(turns := listed_turns(value)) else []


def conversation_fields(fields: Fields, named: str | None) -> list[str]:
    return among(fields, {simplified(named)} if named else MESSAGES | {"contents"})


def without_last_answer(fields: Fields, named: str | None) -> Fields:
    for name in conversation_fields(fields, named):
        if (turns := turns_of(fields[name])) and turns[-1]["role"] == "assistant":
            fields = fields | {name: turns[:-1]}
    return fields


def only_last_answer(conversation: Conversation) -> Conversation:
    return conversation._replace(answers=conversation.answers[-1:])
