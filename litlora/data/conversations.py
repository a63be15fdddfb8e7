"""Reading a row's fields as a conversation or a document."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from litlora.chat_format.dialects import simplified
from litlora.chat_format.json_text import JsonText, as_text, join_texts, parse_if_json, parse_json
from litlora.chat_format.masks import MARKED, as_flag
from litlora.chat_format.messages import (
    Message,
    Tool,
    expand_turns,
    is_parts,
    is_turn,
    is_turn_list,
    read_messages,
    read_text,
    read_tools,
)
from litlora.chat_format.parts import Unread
from litlora.data.masks import apply_row_mask
from litlora.data.schema import RowSchema
from litlora.errors import DataError
from litlora.options.data import DataOptions

_OPENING_LABEL = re.compile(r"[^\n:]{1,30}:")
_TURNS_IN_A_CELL = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']""")
# An object with one of these keys more likely wraps an answer than is one.
_WRAPPING_KEYS = {"text", "content", "value", "parts", "message", "messages", "choices", "candidates", "aliases"}
_WRAPPING_KEYS |= {"spans", "role", "answers", "output", "response", "completion", "toolcalls", "functioncall"}


class NothingToTrain(Exception):
    """The row is well formed but teaches nothing. The message is the reason for skipping it."""


class Document(NamedTuple):
    text: str
    answer_start: int  # 0 without a response marker.
    earlier_answers: int = 0  # The markers before the last.

    @property
    def ends_in_a_prompt(self) -> bool:
        """Whether the label that opens the text, such as `### Human:`, comes again in the answer."""
        label = _OPENING_LABEL.match(self.text, 0, self.answer_start)
        return label is not None and label[0] in self.text[self.answer_start :]


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Tool] | None
    answers: list[int]  # The indices of the messages to train on.
    variables: Mapping[str, Any] = {}  # For the chat template
    unread: tuple[str, ...] = ()  # The keys of its turns that no dialect has
    mask_fields: tuple[str, ...] = ()  # The row's fields that were applied as masks

    @property
    def is_single_turn(self) -> bool:
        roles = [message["role"] for message in self.messages]
        extras = self.tools or self.messages[-1].keys() & {"tool_calls", "reasoning_content"}
        return roles in (["user", "assistant"], ["system", "user", "assistant"]) and not extras

    @property
    def only_answer(self) -> str | None:
        """The text of the one answer, if that is all there is to train on and it could be a label."""
        answer = self.messages[self.answers[0]]
        is_plain = len(self.answers) == 1 and not answer.keys() & {"tool_calls", "reasoning_content", MARKED}
        text = answer["content"]
        return text if is_plain and type(text) is not JsonText and text == text.strip() else None


def is_empty(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value is None or value != value


def read_content(fields: dict[str, Any], schema: RowSchema, options: DataOptions) -> Conversation | Document:
    if schema.text is not None:
        return _document(fields.get(schema.text), options.response_marker)
    extras = {part: fields[name] for part, name in schema.extra_fields.items() if not is_empty(fields.get(name))}
    unread: Unread = {}
    if schema.messages is not None:
        turns = _given_turns(fields, schema.messages)
        if schema.response is not None:
            answer = _answer_turns(fields.get(schema.response), None, unread)
            turns = answer if _repeats(answer, read_messages(turns)) else [*expand_turns(turns), *answer]
    else:
        turns = _pair_turns(fields, schema, extras, unread, options)
    mask_fields = []
    for name in schema.masks:
        given = expand_turns(turns)
        if (turns := apply_row_mask(given, name, fields.get(name))) is not given:
            mask_fields.append(name)
    messages = read_messages(turns, unread)
    if "system" in extras and (system := read_text(extras["system"])):
        if not messages or messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        elif system not in messages[0]["content"]:
            messages[0]["content"] = join_texts([system, messages[0]["content"]], "\n\n")
    if not options.keep_reasoning:
        for message in messages:
            message.pop("reasoning_content", None)
            message.pop("thinking", None)
            if MARKED in message:
                message[MARKED] = {"content": message[MARKED]["content"]}
    # An assistant's turn that opens the conversation answers nothing, and no template can prompt for it.
    answers = [index for index, message in enumerate(messages) if index and _is_answer(message)]
    if not answers:
        raise NothingToTrain("no answer to train on")
    if not any(message["content"].strip() for message in messages[: answers[0]]):
        raise NothingToTrain("the prompt is empty")
    instructed = with_system_prompt(messages, options.system_prompt)
    messages, answers = instructed, [index + len(instructed) - len(messages) for index in answers]
    if not options.allow_json:
        _check_json_is_meant(messages, prompt_is_named=bool(options.prompt_fields))
    variables = _variables(extras["template_kwargs"]) if "template_kwargs" in extras else {}
    return Conversation(
        messages, read_tools(extras.get("tools")), answers, variables, tuple(unread), tuple(mask_fields)
    )


def with_system_prompt(messages: list[Message], system: str | None) -> list[Message]:
    """A conversation's own system message stands, unless it is blank."""
    has_own = bool(messages) and messages[0]["role"] == "system"
    if not system or (has_own and messages[0]["content"].strip()):
        return messages
    return [{"role": "system", "content": system}, *messages[has_own:]]


def _check_json_is_meant(messages: list[Message], prompt_is_named: bool) -> None:
    for message in messages:
        for key, text in message.items():
            if type(text) is not JsonText or message["role"] == "tool":
                continue
            if message["role"] == "assistant":
                is_meant = key == "content" and _is_structured_answer(text)
            else:
                is_meant = message["role"] == "user" and prompt_is_named and '"role": ' not in text
            if not is_meant:
                raise DataError(
                    f"The {message['role']}'s text holds a list or object: {text[:120]!r}. To use one item of it, name "
                    "that with a dot, as in --data.response_field answers.0 or --data.prompt_field question.text. "
                    "To write all of it as JSON, give --data.allow_json true."
                )


def _is_structured_answer(text: str) -> bool:
    try:
        value = json.loads(text)
    except ValueError:  # It was joined to other text.
        return False
    return isinstance(value, dict) and _WRAPPING_KEYS.isdisjoint(map(simplified, value))


def _variables(value: Any) -> dict[str, Any]:
    variables = parse_if_json(value)
    if not isinstance(variables, dict):
        raise DataError(f"A row's `chat_template_kwargs` should be an object, not {value!r:.60}. Fix it.")
    return {name: item for name, item in variables.items() if item is not None}


def _is_answer(message: Message) -> bool:
    says_something = bool(message["content"].strip()) or "tool_calls" in message
    return message["role"] == "assistant" and says_something and "weight" not in message


def _document(value: Any, marker: str | None) -> Document:
    if isinstance(value, list | dict):
        raise DataError(f"The text should be a string, not {value!r:.60}. For turns, use --data.messages_field.")
    text = as_text(value)
    if is_empty(text):
        raise NothingToTrain("the text is empty")
    if marker is None:
        return Document(text, 0)
    # A shell passes "\n" on as two characters.
    written = marker if marker in text else marker.replace("\\n", "\n")
    before, found, answer = text.rpartition(written)
    if not found:
        raise NothingToTrain(f"the response marker {marker!r} is not in the text")
    if is_empty(answer):
        raise NothingToTrain("nothing follows the response marker")
    return Document(text, len(before) + len(found), before.count(written))


def conversation_turns(fields: dict[str, Any], name: str) -> list[Message]:
    return read_messages(_given_turns(fields, name))


def _given_turns(fields: dict[str, Any], name: str) -> Any:
    if is_empty(turns := fields.get(name)):
        return []
    if isinstance(turns, str) and not turns.lstrip().startswith("["):
        raise DataError(
            f"{name!r} holds text, not a list of turns. The fields are {list(fields)!r:.400}. Name the ones to use "
            "with --data.prompt_field and --data.response_field, or with --data.text_field."
        )
    return turns


def _pair_turns(
    fields: dict[str, Any], schema: RowSchema, extras: dict[str, Any], unread: Unread, options: DataOptions
) -> list[Any]:
    """Either side may itself be a list of turns, as in TRL's conversational and preference files."""
    assert schema.response is not None
    parts = [listed_turns(fields[name]) for name in schema.prompt if not is_empty(fields.get(name))]
    answer = _answer_turns(fields.get(schema.response), extras.get("reasoning"), unread)
    turns = read_messages(parts[0], unread) if len(parts) == 1 and is_turn_list(parts[0]) else []
    if _repeats(answer, turns):
        return answer
    if not parts:
        raise NothingToTrain("the prompt is empty")
    if options.template and any(map(is_turn_list, parts)):
        raise DataError(f"--data.prompt_template takes text, but {schema.prompt} holds turns. Remove the option.")
    if turns:
        prompt = [message | {"weight": 0} for message in turns]
    elif any(map(is_turn_list, parts)):
        raise DataError(f"Can't join turns and text from {schema.prompt}. Choose with --data.prompt_field '[NAME]'.")
    else:
        text = join_texts(list(map(read_text, parts)), "\n\n")
        if template := options.template:
            values = [text] if options.prompt_field else [read_text(fields.get(name)) for name in schema.prompt]
            text = template.fill(dict(zip(template.fields, values, strict=True)))
        prompt = [{"role": "user", "content": text}]
    return [*_history_turns(extras.get("history", [])), *prompt, *answer]


def _repeats(answer: list[Message], prompt: list[Message]) -> bool:
    """Preference files often give the whole conversation as the answer. `prompt` is empty unless it has turns."""
    if answer[0]["role"] == "assistant":
        return False
    return not prompt or any(message["content"] == prompt[-1]["content"] for message in answer)


def listed_turns(value: Any) -> Any:
    """A table's cell holds its turns as text."""
    if isinstance(value, str) and _TURNS_IN_A_CELL.match(value):
        turns = parse_if_json(value)
        return turns if isinstance(turns, list) and all(map(is_turn, turns)) else value
    return [value] if isinstance(value, dict) and is_turn(value) else value


def _answer_turns(response: Any, reasoning: Any, unread: Unread) -> list[Message]:
    turn = {"role": "assistant", "content": response}
    if reasoning is not None and as_flag(reasoning) is None:  # A flag only says whether the model was thinking.
        turn["reasoning"] = reasoning
    if is_turn_list(response := listed_turns(response)):
        return read_messages(response, unread)
    if not isinstance(response, str) and is_parts(response):  # Which may hold calls and masks too
        return read_messages([turn | {"content": response if isinstance(response, list) else [response]}], unread)
    return [turn | {"content": read_text(response)}]


def _history_turns(history: Any) -> list[Any]:
    if isinstance(history, str):
        history = parse_json(history, "`history`")
    if is_turn_list(history):
        return history
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise DataError(f"`history` should be a list of [prompt, answer] pairs, not {history!r:.60}. Fix or rename it.")
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for pair in history for role, text in zip(roles, pair, strict=True)]
