"""Reading prompts, from options or files, and encoding them in the format that the model was trained on."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from litlora.chat_format.dialects import simplified
from litlora.chat_format.json_text import parse_if_json
from litlora.chat_format.masks import MARKED
from litlora.chat_format.messages import read_messages, read_text, read_tools
from litlora.chat_format.tokenizer import OverLimit
from litlora.data.conversations import Conversation, NothingToTrain, is_empty, read_content, with_system_prompt
from litlora.data.readers import read_file
from litlora.data.row_schema import leaves_out_material, normalise_row
from litlora.data.rows import BARE_TEXT, Row
from litlora.data.schema import RESPONSE, Recognizer, RowSchema
from litlora.errors import DataError, OptionError
from litlora.generation.engine import max_length
from litlora.inference.source import ModelSource
from litlora.options.data import DataOptions
from litlora.options.prompt_template import PromptTemplate

Messages = list[dict[str, Any]]
Tools = list[dict[str, Any]] | None

_LAST_CHARACTERS = 1000  # More than the last token depends on
_PLACEHOLDER_ANSWER = "?"  # A row needs an answer to be recognised.


class TooLong(OptionError):
    """A prompt leaves no room for an answer."""


@dataclass(frozen=True)
class Prompt:
    tokens: Sequence[int]
    continues_text: bool = False  # The answer goes on from the prompt's last word, not in a turn of its own
    skip: str = ""  # The end of the response marker, which the model writes as a part of its first token


class Question(NamedTuple):
    """A prompt before it is encoded."""

    place: str  # Its file and line, for messages
    prompt: str | Messages  # Empty for a row that has none
    tools: Tools = None
    variables: Mapping[str, Any] = {}  # For the chat template
    is_filled: bool = False  # It was made with the run's prompt template
    fields: Mapping[str, Any] = {}  # The row as its file has it


def encode(
    source: ModelSource,
    prompt: str | Messages,
    tools: Tools = None,
    variables: Mapping[str, Any] | None = None,
    is_filled: bool = False,
) -> Prompt:
    """Every way of asking a model comes here, so that all use the run's system prompt, prompt template and format."""
    tokenizer, skip = source.tokenizer, ""
    is_text = tokenizer.is_plain_text
    if not prompt:
        raise OptionError("The prompt is empty, so there is nothing to continue.")
    try:  # Python passes on the bytes of a flag or a pipe that it can't decode as lone surrogates.
        json.dumps([prompt, tools], ensure_ascii=False, skipkeys=True, default=str).encode()
    except UnicodeEncodeError as error:
        invalid = error.object[error.start]
        raise OptionError(f"The prompt holds {invalid!a}, which is not valid Unicode. Give it as UTF-8 text.") from None
    template = None if is_filled else source.reading.template
    if template or source.reading.system_prompt:
        prompt = [_filled(template, message) if template else message for message in as_messages(prompt)]
        prompt = with_system_prompt(prompt, source.reading.system_prompt)
    if is_text and (marker := source.reading.response_marker):
        texts = [prompt] if isinstance(prompt, str) else [message["content"] for message in read_messages(prompt)]
        prompt, skip = _with_marker(source, "\n\n".join(texts), marker)
    context = max_length(source.checkpoint.config)
    try:
        tokens = tokenizer.encode_prompt(prompt, tools, variables, limit=context)
    except OverLimit:
        raise TooLong(f"The prompt has more tokens than the model's context of {context:,}. Shorten it.") from None
    if not tokens:
        raise OptionError("The prompt is empty, so there is nothing to continue.")
    if tools and tokens == tokenizer.encode_prompt(prompt, None, variables):
        raise OptionError("This model's prompt format has no place for tools. Leave them out, or use another model.")
    source.require_token(max(tokens))
    if len(tokens) >= context:
        raise TooLong(
            f"The prompt has {len(tokens):,} tokens, which leaves no room for an answer in the model's context of "
            f"{context:,}. Shorten it."
        )
    return Prompt(tokens, is_text, skip)


def as_messages(prompt: str | Messages) -> Messages:
    return read_messages([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)


def _filled(template: PromptTemplate, message: dict[str, Any]) -> dict[str, Any]:
    """A user's text is the template's one field. For several, it is a JSON object of them."""
    if message["role"] != "user":
        return message
    names, text = template.fields, message["content"]
    values = {names[0]: text} if len(names) == 1 else parse_if_json(text.strip())
    if not (isinstance(values, dict) and values.keys() >= set(names)):
        raise OptionError(
            f"This model's prompt is made of the fields {names}. Give them as columns of a --prompt_file, or write "
            f"the prompt as a JSON object: {json.dumps(dict.fromkeys(names, '...'), ensure_ascii=False)}."
        )
    return message | {"content": template.fill({name: read_text(values[name]) for name in names})}


def read_prompt_file(path: Path, options: DataOptions) -> Iterator[Question]:
    """Rows are read as training data is, without their last answer. `options` may name fields that the rows lack.

    A row without a prompt gives an empty one.
    """
    # `encode` adds the system prompt, unless the caller has another.
    options = replace(options, system_prompt=None)
    recognizers = [Recognizer(options), Recognizer(DataOptions())]

    def is_schema(columns: tuple[str, ...]) -> bool:
        return any(_schema(each, columns) for each in recognizers)

    complete: dict[str, None] = {}  # The fields of an earlier row
    for row in read_file(path, is_schema, options.encoding, bare_text=True):
        if row.fields.keys() == {BARE_TEXT}:
            text = row.fields[BARE_TEXT]
            yield Question(row.place, "" if is_empty(text) else text, fields={"prompt": text})
            continue
        if all(map(is_empty, row.fields.values())):
            yield Question(row.place, "", fields=row.fields)
            continue
        try:
            fields = normalise_row(row.fields, options)
            if fields.keys() < complete.keys() and not _schema(recognizers[0], tuple(fields)):
                fields = complete | fields  # Some exports leave a null field out.
            found = [(schema, each.options) for each in recognizers if (schema := _schema(each, tuple(fields)))]
            if not found:
                raise DataError(
                    f"Can't tell the prompt from the fields {list(row.fields)!r:.200}. "
                    "Put it in `prompt`, `messages` or `text`, or in the fields that the run was trained on."
                )
            complete = dict.fromkeys(fields)
            schema, template = found[0][0], found[0][1].prompt_template
            if options.labels and schema.material and leaves_out_material(schema, fields):
                raise DataError(
                    f"Can't tell whether to classify {list(schema.prompt)} or {list(schema.material)}. "
                    "Rename the fields that the model was not trained on."
                )
            question = _question(Row(row.place, fields), schema, replace(options, prompt_template=template))
            yield question._replace(is_filled=bool(template), fields=row.fields)
        except NothingToTrain:
            yield Question(row.place, "", fields=row.fields)
        except DataError as error:
            raise DataError(f"{row.place}: {error}") from None


def read_tools_option(tools: str | Tools) -> Tools:
    return read_tools(_given_json("tools", tools))


def read_messages_option(messages: str | Messages) -> Messages:
    return read_messages(_given_json("messages", messages))


def _with_marker(source: ModelSource, text: str, marker: str) -> tuple[str, str]:
    """The text as it was before an answer in training, and the space that the model will add."""
    if marker.rstrip() not in text:
        marker = marker.replace("\\n", "\n")  # As the run read it.
    if marker.rstrip() not in text or not marker.strip():
        text = text if text.endswith(marker) else text + marker
    elif text.endswith(marker.rstrip()):
        return text, ""  # The caller has ended it so, and gets the continuation as it is.
    alone, joined = (source.tokenizer.encode(text[-_LAST_CHARACTERS:] + word) for word in ("", "the"))
    if text.endswith(marker) and marker.endswith(" ") and joined[: len(alone)] != alone:
        return text[:-1], " "
    return text, ""


def _given_json(option: str, value: object) -> object:
    """From a file's name, JSON or a list."""
    if not isinstance(value, str) or value.lstrip()[:1] in ("[", "{"):
        return value
    try:
        return Path(value).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise DataError(f"Can't read --{option}: {error}. Give a UTF-8 file that holds a JSON list.") from None


def _schema(recognizer: Recognizer, columns: tuple[str, ...]) -> RowSchema | None:
    options = recognizer.options
    labelled, answered = (*columns, "label"), (*columns, options.response_field or "response")
    relabelled = (*(name for name in columns if simplified(name) not in RESPONSE), "label")  # As of `text` and `target`
    for names in (labelled, columns, answered, relabelled) if options.labels else (columns, answered, labelled):
        try:
            return recognizer.schema_of(names)
        except DataError:
            continue
    return None


def _question(row: Row, schema: RowSchema, options: DataOptions) -> Question:
    if schema.text is not None:
        text = read_content(row.fields, schema, DataOptions()).text  # type: ignore[union-attr]
        marker = options.response_marker or ""
        marker = marker if marker in text else marker.replace("\\n", "\n")
        return Question(row.place, text[: text.rindex(marker) + len(marker)] if marker in text else text)
    answered = replace(schema, response=schema.response or "response", masks=())
    content = read_content(row.fields | {str(answered.response): _PLACEHOLDER_ANSWER}, answered, options)
    assert isinstance(content, Conversation)
    messages = content.messages[:-1]
    messages = messages[:-1] if messages[-1]["role"] == "assistant" else messages
    unmarked = [{key: value for key, value in message.items() if key != MARKED} for message in messages]
    return Question(row.place, unmarked, content.tools, content.variables)
