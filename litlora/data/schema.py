"""Recognising, from a row's field names, which field plays which part."""

import shlex
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from litlora.chat_format.dialects import simplified
from litlora.chat_format.masks import names_the_loss
from litlora.chat_format.messages import ROLE_KEYS
from litlora.errors import DataError
from litlora.options.data import DataOptions


def _names(words: str) -> frozenset[str]:
    return frozenset(words.split())


# Names are compared in lower case, without spaces or punctuation.
MESSAGES = _names("messages conversations conversation chat dialog dialogue msgs")
PROMPT = _names(
    "instruction instructions instr inst prompt prompts question questions ques qn q query problem request "
    "user human usermessage userprompt userinput userquery prompttext questiontext"
)
RESPONSE = _names(
    "output outputs out response responses resp completion completions answer ans a reply solution target targets tgt "
    "assistant bot gpt assistantmessage assistantresponse expectedoutput outputtext targettext answertext responsetext"
)
INPUT = _names("input inputs inp in inputtext textinput")  # The prompt if nothing else is, or else a part of it.
CONTEXT = _names("context ctx passage")
SOURCE = _names("source src sourcetext")  # Usually says where a row came from, so only the last resort for a prompt.
CHOSEN = _names("chosen chosenmessages chosenresponse preferredoutput")
REJECTED = _names("rejected rejectedmessages rejectedresponse nonpreferredoutput")
LAST_RESORT_MESSAGES = CHOSEN | _names("contents")  # In a row with no prompt
# Beside a conversation, these usually hold what a grader compares the model's answer with.
REFERENCE = _names("target targets tgt targettext solution expectedoutput")
VERDICT = _names("label ktotag ktolabel desirable isdesirable train trainable weight lossweight lossscale sampleweight")
TEXT = _names("text txt content document")
LABEL = _names("label labels summary answers")  # Beside `text`, these suggest that the text is a prompt.
LABELS = _names("label labels")  # The answer, in a row that has no other
CLASSES = LABELS | _names("class category sentiment intent topic emotion labeltext labelname")
LABELLED = _names("sentence review tweet comment message")  # Beside a label, the last resort for a prompt
ROLE = frozenset(ROLE_KEYS)  # Beside `text`, these suggest that the row is one turn of a conversation.
LETTERS = _names("a b c d e")  # With a `b` among the fields, these are the choices of a question.
# Beside a prompt, these are probably needed to answer it.
MATERIAL = TEXT | _names("article paragraph choices options endings")
MATERIAL |= {word + mark for word in ("option", "choice", "op") for mark in "abcde012345"}
EXTRAS = {
    "system": _names("system sys systemprompt systemmessage systeminstruction"),
    "tools": _names("tools functions"),
    "reasoning": _names("reasoning reasoningcontent thinking"),
    "history": _names("history"),
    "template_kwargs": _names("chattemplatekwargs templatekwargs"),
}


def how_to_predict(column: str) -> str:
    return f"To predict {column!r} from the text, give --data.response_field {shlex.quote(column)}."


class AmbiguousSchema(DataError):
    """The fields are of a known kind, but the user has to choose between them."""


@dataclass(frozen=True)
class RowSchema:
    """Field names as the file spells them. One of `text`, `messages` and `prompt` is set."""

    text: str | None = None
    messages: str | None = None
    prompt: tuple[str, ...] = ()
    response: str | None = None
    system: str | None = None
    tools: str | None = None
    reasoning: str | None = None
    history: str | None = None
    template_kwargs: str | None = None
    is_labelled: bool = False  # `response` is a class, whose spellings are made one
    # Fields whose part depends on their value
    verdicts: tuple[str, ...] = ()  # May reject the row, as KTO's `label` does
    masks: tuple[str, ...] = ()  # May say which turns are trained
    replies: tuple[str, ...] = ()  # May answer a conversation that ends in a prompt
    material: tuple[str, ...] = ()  # May be needed in the prompt, such as a passage or choices

    @property
    def main_fields(self) -> list[str]:
        return [name for name in (self.text, self.messages, *self.prompt, self.response) if name is not None]

    @property
    def extra_fields(self) -> dict[str, str]:
        return {part: getattr(self, part) for part in EXTRAS if getattr(self, part) is not None}

    @property
    def has_class_field(self) -> bool:
        return simplified(self.response or "") in CLASSES

    def describe(self) -> str:
        if self.text is not None:
            return f"plain text in {self.text!r}"
        if self.messages is not None:
            main = f"conversations in {self.messages!r}"
            main += f", last answers in {self.response!r}" if self.response else ""
        else:
            main = f"prompts in {' + '.join(map(repr, self.prompt))}"
            main += f", answers in {self.response!r}" if self.response else ""
        return ", ".join([main, *(f"{part} in {name!r}" for part, name in self.extra_fields.items())])


class Recognizer:
    def __init__(self, options: DataOptions) -> None:
        self.options = options
        self.schema_of = lru_cache(maxsize=1024)(self._recognize)

    def is_schema(self, columns: tuple[str, ...]) -> bool:
        try:
            self.schema_of(columns)
        except DataError as error:
            return isinstance(error, AmbiguousSchema)
        return True

    def _recognize(self, columns: tuple[str, ...]) -> RowSchema:
        options, fields = self.options, _Fields(columns)
        if options.text_field:
            return RowSchema(text=fields.named(options.text_field, "text_field"))
        if options.messages_field:
            return self._conversation(fields, fields.named(options.messages_field, "messages_field"))
        pair_is_named = options.prompt_fields or options.response_field
        if not pair_is_named and (messages := fields.one(MESSAGES, "messages_field")):
            return self._conversation(fields, messages)
        is_turn = fields.among(ROLE)
        if not (pair_is_named or is_turn) and options.response_marker and (text := fields.one(TEXT, "text_field")):
            return RowSchema(text=text)
        if pair := self._pair(fields):
            return pair
        fields = _Fields(columns)  # With the answer that no prompt was found for
        if not pair_is_named and (messages := fields.one(LAST_RESORT_MESSAGES, "messages_field")):
            return self._conversation(fields, messages)
        text = None if pair_is_named else fields.one(TEXT, "text_field")
        if text and is_turn:
            raise AmbiguousSchema(
                f"The fields {fields} look like one turn of a conversation. Put each conversation's turns in one "
                f"row, as a list in `messages`, or train on the bare text with --data.text_field {text}."
            )
        if text and not fields.among(PROMPT | RESPONSE | INPUT | LABEL):
            return RowSchema(text=text)
        if not text and fields.among(_names("inputids")):
            raise DataError(
                f"The fields {fields} hold token ids, which aren't read, since nothing says which tokenizer made them. "
                "Give the text or the messages that they were made from."
            )
        texts = [text] if text else fields.among(TEXT | LABELLED)
        hints = [f"{how_to_predict(name)} " for name in fields.among(CLASSES | _names("target")) if texts]
        raise (AmbiguousSchema if text else DataError)(
            f"Can't tell what to train on from the fields {fields}. {''.join(hints[:1])}"
            "If none is missing, name them with "
            "--data.prompt_field and --data.response_field, or with --data.messages_field or --data.text_field. "
            "A field inside another is named with a dot, as in translation.en."
        )

    def _conversation(self, fields: "_Fields", messages: str, response: str | None = None) -> RowSchema:
        return RowSchema(
            messages=messages,
            response=response,
            system=fields.extra("system"),
            tools=fields.extra("tools"),
            template_kwargs=fields.extra("template_kwargs"),
            verdicts=tuple(fields.among(VERDICT)),
            masks=fields.masks,
            replies=() if response else tuple(fields.among(RESPONSE) or fields.among(CHOSEN)),
        )

    def _pair(self, fields: "_Fields") -> RowSchema | None:
        """Fields that the user names are taken first, so that they can't be recognised as something else."""
        named, option = self.options.prompt_fields, "prompt_field" if self.options.prompt_field else "prompt_template"
        prompt = [fields.named(name, option) for name in named]
        letters = LETTERS if fields.among(_names("b")) else frozenset()
        response: str | None
        if self.options.response_field:
            response = fields.named(self.options.response_field, "response_field")
        else:
            response = fields.one(RESPONSE - letters, "response_field") or fields.one(CHOSEN, "response_field")
        # Beside token ids, labels are ids too. Beside a role or a conversation, they mask or judge it.
        is_labelled = response is None and not fields.among(_names("inputids role") | MESSAGES | LAST_RESORT_MESSAGES)
        if is_labelled:
            response = fields.one(LABELS, "response_field")
        if response is None:
            return None
        # Beside any other answer, a `text` may be the whole example.
        is_class = is_labelled or (self.options.response_field and not fields.among(MESSAGES))
        for names in (PROMPT, INPUT, CONTEXT, SOURCE, *((TEXT, LABELLED) if is_class else ())):
            # A `source` beside a `text` is where the text came from.
            if not prompt and not (names is SOURCE and fields.among(TEXT | LABELLED if is_labelled else TEXT)):
                prompt = [found] if (found := fields.one(names, "prompt_field")) else []
        if not prompt:
            messages = fields.one(MESSAGES, "prompt_field")
            return self._conversation(fields, messages, response) if messages else None
        if isinstance(self.options.prompt_field, str) or not named:
            prompt += fields.among(INPUT) + fields.among(CONTEXT)
        if self.options.response_field and not self.options.prompt_field and simplified(response) in CLASSES:
            is_labelled = bool(named) or simplified(prompt[0]) in TEXT | LABELLED
        unread = MATERIAL | letters | (LABELLED if is_labelled else frozenset())
        material = () if named else tuple(fields.among(unread))
        extras: dict[str, Any] = {part: fields.extra(part) for part in EXTRAS}
        masks = tuple(name for name in fields.masks if name not in fields.among(LABELS))  # Those are classes here.
        extras |= {"verdicts": tuple(fields.among(VERDICT)), "masks": masks}
        return RowSchema(prompt=tuple(prompt), response=response, is_labelled=is_labelled, material=material, **extras)


class _Fields:
    """A row's field names. Each can be taken for one part only."""

    def __init__(self, columns: tuple[str, ...]) -> None:
        self.columns = columns
        self.free = {column: simplified(column) for column in columns}

    def __str__(self) -> str:
        return ", ".join(f"{column!r:.40}" for column in self.columns[:30]) or "(none)"

    @property
    def masks(self) -> tuple[str, ...]:
        """The fields that may mask turns. Beside token ids, masks are by token, and are ignored."""
        if self.among(_names("inputids")):
            return ()
        return tuple(name for name, simple in self.free.items() if names_the_loss(simple) or simple in LABELS)

    def among(self, names: frozenset[str]) -> list[str]:
        return [column for column, simple in self.free.items() if simple in names]

    def one(self, names: frozenset[str], option: str) -> str | None:
        found = self.among(names)
        if len(found) > 1:
            raise AmbiguousSchema(
                f"The fields are {self}, and {found} could each be meant. Choose with --data.{option}."
            )
        return self._take(found[0]) if found else None

    def extra(self, part: str) -> str | None:
        found = self.among(EXTRAS[part])
        if len(found) > 1:
            raise AmbiguousSchema(f"The fields {found} could each hold the {part}. Remove or rename all but one.")
        return self._take(found[0]) if found else None

    def named(self, name: str, option: str) -> str:
        found = [name] if name in self.free else self.among(frozenset([simplified(name)]))
        if len(found) != 1:
            verb = "has the field" if option == "prompt_template" else "is"
            raise DataError(f"--data.{option} {verb} {name!r}, but the fields are {self}. Name one of them, once.")
        return self._take(found[0])

    def _take(self, column: str) -> str:
        del self.free[column]
        return column
