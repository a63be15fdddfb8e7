"""Rendering conversations and documents to text, with the spans of it that are trained."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

from litlora.chat_format.masks import MARKED, unmasked_spans
from litlora.chat_format.messages import Message, Tool
from litlora.chat_format.parts import Arguments
from litlora.chat_format.template import ChatTemplate, TemplateRefusal, has_default, variables_read
from litlora.chat_format.tokenizer import Tokenizer
from litlora.data.conversations import Conversation, Document
from litlora.data.turns import AnswerTrimmer, FirstAnswers, Turn, TurnRenderer, has_reasoning

# The values that turn reasoning off and on. An effort counts only if it is none by default, as Mistral's is.
_THINKING_SWITCHES = {"enable_thinking": (None, True), "thinking": (None, True), "reasoning_effort": ("none", "high")}
_FROM_THE_DATA = {"messages", "tools", "documents", "add_generation_prompt", "strftime_now"}
_MAX_COUNTED = 1024
MAX_MESSAGES = 1000  # Some templates take quadratic time in the turns.
MAX_EXAMPLES = 128  # Of one conversation. Their tokens grow with the square of this.
_FEW_ANSWERS = 16  # Up to this many, each is rendered with all that precedes it.
# The tokenizer needs over a hundred bytes for each character that it is given at once.
PIECE_CHARACTERS = 250_000


class RenderedText(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # In characters. None if the text is only a prompt.
    answer_start: int = 0  # Of the first answer, also where the prompt is trained.


class Rendered(NamedTuple):
    samples: list[RenderedText]
    prompt: str | None  # What the first answer answers. None for plain text, whose samples are its pieces.
    is_complete: bool = True  # False if later turns were left out.
    opening: tuple[int, ...] = ()  # The tokens before the first sample's text.
    remarks: Sequence[str] = ()
    encode: Callable[[str], Any] | None = None  # In place of the tokenizer, for text that holds escapes
    value: int | None = None  # For `Examples.values`


class Renderer:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, max_length: int, mask_prompt: bool) -> None:
        self.tokenizer, self.max_length, self.mask_prompt = tokenizer, max_length, mask_prompt
        self.turns = TurnRenderer(template, tokenizer)
        self.control, self.variables = tokenizer.control_tokens(template), _RowVariables(template)
        self._trimmer = AnswerTrimmer(replace(template, variables=self.variables.for_reasoning), tokenizer)
        self.template_ids: set[int] = set()  # The added tokens that the template, not the data, has written.
        self._stops = tuple(filter(None, map(tokenizer.backend.id_to_token, tokenizer.stop_ids)))
        self._dropped: dict[tuple[Any, ...], str | None] = {}

    @property
    def exchange_ids(self) -> set[int]:
        """Those of `template_ids` that even a plain exchange has."""
        try:
            return self.template_ids & self.turns.added_ids("".join(self.turns.exchange("Yes")))
        except TemplateRefusal:
            return self.template_ids

    def render(
        self,
        content: Conversation | Document,
        first_answers: FirstAnswers = list,
        value: int | None = None,  # With one, the content is judged as a whole, and so must be one example.
        prefill: str | None = None,  # With one, only the prompt is kept, and this follows it.
    ) -> Rendered:
        if isinstance(content, Conversation) and content.answers[0] >= MAX_MESSAGES:
            raise _too_many_turns()
        rendered = (
            self._document(content) if isinstance(content, Document) else self._conversation(content, first_answers)
        )
        if value is None:
            return rendered
        if len(rendered.samples) > 1:
            raise TemplateRefusal("rewrites earlier turns, so several answers can't be judged as one")
        if prefill is not None:  # Tokenised alone, as it is when the model is asked
            text, _, answer_start = rendered.samples[0]
            rendered = rendered._replace(samples=[RenderedText(text[:answer_start] + prefill, [])])
        return rendered._replace(value=value)

    def _document(self, document: Document) -> Rendered:
        opening = tuple(self.tokenizer.opening(document.text))
        eos = "" if document.text.rstrip().endswith(self._stops) else self.tokenizer.eos
        text = document.text + eos
        if not document.answer_start:
            return Rendered([RenderedText(piece, [(0, len(piece))]) for piece in _pieces(text)], None, opening=opening)
        spans = [(document.answer_start, len(text if eos else text.rstrip()))]
        return Rendered(
            [RenderedText(self._clip(text), spans, document.answer_start)],
            text[: document.answer_start],
            opening=opening,
        )

    def _conversation(self, conversation: Conversation, first_answers: FirstAnswers) -> Rendered:
        tools, answers = conversation.tools, conversation.answers
        given = [self._trimmer.trim(message, first_answers) for message in conversation.messages]
        variables, remarks = self.variables.of(conversation)
        messages, escaped = given, False
        if self.control.are_in(_all_text(given, tools, variables)):
            messages, tools, variables = self.control.escape([given, tools, variables])
            escaped = True
            remarks.append("a message spells a turn or stop token, which is taken as plain text")
        turns = self.turns.with_variables(variables) if variables else self.turns
        conversation = Conversation(messages, tools, answers, variables)
        samples, count = self._samples(turns, conversation, self.max_length)
        reached = conversation._replace(messages=messages[: answers[count - 1] + 1], answers=answers[:count])
        if escaped:  # A template may refuse a message for holding its markers.
            turns.template.render(given[: len(reached.messages)], tools, add_generation_prompt=False)
        self._check_nothing_dropped(turns, reached)
        if len(samples) > 1:
            remarks.append("the template rewrites earlier turns, so several examples repeat them as context")
        samples = [
            RenderedText(self._clip(text), spans if self.mask_prompt else [(0, len(text))], spans[0][0])
            for text, spans, _ in samples
        ]
        prompt = "\0".join([message["content"].strip() for message in messages[: answers[0]]])
        encode = self.control.encode if escaped else None
        return Rendered(samples, prompt, is_complete=count == len(answers), remarks=remarks, encode=encode)

    def _samples(
        self, turns: TurnRenderer, conversation: Conversation, max_length: int | None
    ) -> tuple[list[RenderedText], int]:
        """The rendered texts, and how many of the answers they hold."""
        messages, tools, answers, *_ = conversation
        if len(answers) > _FEW_ANSWERS:
            with suppress(_NotAChain):
                samples, count = self._collect(turns, conversation, _chained(turns, conversation), max_length)
                prompt, answer, tail = turns.render(messages[: answers[count - 1]], messages[answers[count - 1]], tools)
                if [sample.text for sample in samples] == [prompt + answer + tail]:
                    return samples, count
        in_full = (turns.render(messages[:index], messages[index], tools) for index in answers)
        return self._collect(turns, conversation, in_full, max_length)

    def _collect(
        self, turns: TurnRenderer, conversation: Conversation, rendered: Iterator[Turn], max_length: int | None
    ) -> tuple[list[RenderedText], int]:
        """An answer joins the sample before it if its prompt begins with that sample, and otherwise starts its own."""
        messages, tools, answers, *_ = conversation
        samples: list[RenderedText] = []
        end = count = 0  # Of the last answer, and of the answers
        next_count = 4 * (max_length or 0)  # Counting tokens is slow, so wait until a prompt could be too long.
        for index in answers:
            prompt, answer, tail = next(rendered)
            is_past_a_limit = index >= MAX_MESSAGES or len(samples) >= MAX_EXAMPLES
            if max_length and count and (is_past_a_limit or (len(prompt) > next_count and index != answers[-1])):
                if self._fills(prompt, max_length):
                    break
                next_count = len(prompt) * 5 // 4
            spans = [(0, len(answer))]
            if MARKED in messages[index]:
                spans = _unmasked(turns, messages[:index], messages[index], tools, answer)
            spans = [(len(prompt) + start, len(prompt) + stop) for start, stop in spans]
            if samples and prompt.startswith(samples[-1].text[:end]):
                spans = samples.pop().spans + spans
            samples.append(RenderedText(prompt + answer + tail, spans))
            end, count = len(prompt) + len(answer), count + 1
            if index >= MAX_MESSAGES:
                raise _too_many_turns()
            if len(samples) > MAX_EXAMPLES:
                raise TemplateRefusal(
                    f"rewrites earlier turns, so that a conversation needs over {MAX_EXAMPLES} examples, each with "
                    "all the turns before it. That is the limit: split the conversation, or give most answers weight 0"
                )
        return samples, count

    def _fills(self, prompt: str, max_length: int) -> bool:
        return len(self.control.encode(self._clip(prompt)).ids) >= max_length

    def _clip(self, text: str) -> str:
        """Enough of the text to overflow an example, so that a huge row costs no more than a long one."""
        size = 8 * self.max_length + 4096
        # The margin keeps the tokens that the cut changes away from those that are used.
        while (
            size < len(text) and len(self.tokenizer.encode(self.control.restore(text[:size]))) < self.max_length + 256
        ):
            size *= 2
        return text[:size]

    def _check_nothing_dropped(self, turns: TurnRenderer, conversation: Conversation) -> None:
        """Render a copy with a unique word for each text, once for each shape of conversation.

        Searching for the real text would fail both ways: templates rewrite it, and "Yes" is found anywhere.
        """
        messages, tools, answers, variables, *_ = conversation
        shape = (bool(tools), repr(variables) if variables else "", *answers, *map(_shape, messages))
        if shape not in self._dropped:
            probe, words = _with_probes(conversation)
            text = "".join(sample.text for sample in self._samples(turns, probe, None)[0])
            if len(self._dropped) > 4096:
                self._dropped.clear()
            self._dropped[shape] = " and ".join(dict.fromkeys(words[word] for word in words if word not in text))
            self.template_ids |= self.turns.added_ids(text)
        if dropped := self._dropped[shape]:
            raise TemplateRefusal(f"drops {dropped}")


class _RowVariables:
    """A row's template variables: its own, and the switch that gives its reasoning a place."""

    def __init__(self, template: ChatTemplate) -> None:
        self._read = variables_read(template.source) - _FROM_THE_DATA - template.special_tokens.keys()
        # The user's own setting stands, even if reasoning is then refused.
        free = [name for name in _THINKING_SWITCHES if name in self._read and not has_default(template.source, name)]
        self._switch = next((name for name in free if _is_off(template, name)), None)
        self.for_reasoning = {self._switch: _THINKING_SWITCHES[self._switch][1]} if self._switch else {}
        self._rows = 0
        self._counts: Counter[tuple[str, str]] = Counter()

    def of(self, conversation: Conversation) -> tuple[dict[str, Any], list[str]]:
        """The variables to render this row with, and remarks on them."""
        self._rows += 1
        if not (conversation.variables or self._switch):
            return {}, []
        variables = {name: value for name, value in conversation.variables.items() if name in self._read}
        unread = [name for name in conversation.variables if name not in variables]
        remarks = [f"the template variable {name!r:.40} is set, which the template doesn't take" for name in unread]
        answers = (conversation.messages[index] for index in conversation.answers)
        if self._switch and self._switch not in variables and any(map(has_reasoning, answers)):
            variables |= self.for_reasoning
            remarks.append(f"an answer has reasoning, so the template's {self._switch} is turned on")
        for name, value in variables.items():
            if (setting := (name, json.dumps(value))) in self._counts or len(self._counts) < _MAX_COUNTED:
                self._counts[setting] += 1
        return variables, remarks

    def usual(self) -> dict[str, Any]:
        """The variables of most rows, which the saved template should default to."""
        return {name: json.loads(value) for (name, value), count in self._counts.items() if 2 * count > self._rows}


def _is_off(template: ChatTemplate, switch: str) -> bool:
    off, on = _THINKING_SWITCHES[switch]
    with suppress(TemplateRefusal):
        usual, turned_off, turned_on = (
            replace(template, variables=variables).render(
                [{"role": "user", "content": "Hi"}], None, add_generation_prompt=True
            )
            for variables in ({}, {switch: off} if off else {}, {switch: on})
        )
        return usual == turned_off != turned_on
    return False


class _NotAChain(Exception):
    """The template rewrites earlier turns, so a conversation can't be rendered turn by turn."""


def _too_many_turns() -> TemplateRefusal:
    return TemplateRefusal(f"is given over {MAX_MESSAGES:,} turns. That is the limit: split the conversation")


def _all_text(messages: list[Message], tools: list[Tool] | None, variables: Mapping[str, Any]) -> str:
    texts = [
        message["content"] if len(message) == 2 else json.dumps(message, ensure_ascii=False) for message in messages
    ]
    return "\0".join([*texts, json.dumps([tools, variables], ensure_ascii=False)] if tools or variables else texts)


def _chained(turns: TurnRenderer, conversation: Conversation) -> Iterator[Turn]:
    """Each answer is rendered after the first prompt and the answer before it alone, and its own part is appended.

    That takes linear time. It is right if the template leaves earlier turns as they are, which the caller checks.
    """
    messages, tools, answers, *_ = conversation
    opening = messages[: answers[0]]
    turn = turns.render(opening, messages[answers[0]], tools)
    yield turn
    for before, index in pairwise(answers):
        try:
            last = turns.render(opening, messages[before], tools)
            prompt, answer, tail = turns.render(opening + messages[before:index], messages[index], tools)
        except TemplateRefusal:
            raise _NotAChain from None
        if not prompt.startswith(shared := last.prompt + last.answer):
            raise _NotAChain
        turn = Turn(turn.prompt + turn.answer + prompt[len(shared) :], answer, tail)
        yield turn


def _unmasked(
    turns: TurnRenderer, history: list[Message], message: Message, tools: list[Tool] | None, answer: str
) -> list[tuple[int, int]]:
    spans = unmasked_spans(answer, turns.render(history, message | message[MARKED], tools).answer)
    if not spans:
        raise TemplateRefusal("rewrites an answer that is masked in part, so that the mask can't be placed")
    return spans


def _pieces(text: str) -> Iterator[str]:
    """Cut before a space where there is one, since tokens begin there."""
    start = 0
    while len(text) - start > 2 * PIECE_CHARACTERS:
        end = start + PIECE_CHARACTERS
        end = max(end, text.find(" ", end, end + PIECE_CHARACTERS // 2))
        yield text[start:end]
        start = end
    yield text[start:]


def _shape(message: Message) -> tuple[Any, ...]:
    calls = len(message.get("tool_calls", ()))
    return message["role"], not message["content"].strip(), "reasoning_content" in message, calls


def _with_probes(conversation: Conversation) -> tuple[Conversation, dict[str, str]]:
    """The conversation with its texts replaced, and what each replacement stands for."""
    words: dict[str, str] = {}

    def word(what: str) -> str:
        words[text := f"litlora{len(words)}probe"] = what
        return text

    def replaced(index: int, message: Message) -> Iterator[tuple[str, Any]]:
        role, trained = message["role"], index in conversation.answers
        # Templates rightly leave the reasoning of past turns out, and with it what was said beside a tool call.
        if message["content"].strip() and (trained or "tool_calls" not in message):
            beside_call = "the text beside a tool call" if "tool_calls" in message else None
            yield "content", word(beside_call or ("tool results" if role == "tool" else f"the {role} text"))
        if "reasoning_content" in message and trained:
            yield from dict.fromkeys(("reasoning_content", "thinking"), word("the reasoning")).items()
        if calls := message.get("tool_calls"):
            functions = ({"name": word("tool calls"), "arguments": Arguments(x=word("tool calls"))} for _ in calls)
            yield "tool_calls", [call | {"function": function} for call, function in zip(calls, functions, strict=True)]

    messages = [message | dict(replaced(index, message)) for index, message in enumerate(conversation.messages)]
    for message in messages:
        message.pop(MARKED, None)
    tools = conversation.tools and [
        tool | {"function": tool["function"] | {"name": word("the list of tools")}} for tool in conversation.tools
    ]
    return Conversation(messages, tools, conversation.answers), words
