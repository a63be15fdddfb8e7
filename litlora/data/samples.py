"""Conversations and documents to samples: text, and the spans of it that are trained."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from litlora.checkpoint.messages import Message
from litlora.checkpoint.template import ChatTemplate, TemplateRefusal
from litlora.checkpoint.tokenizer import Tokenizer
from litlora.data.answers import AnswerTrimmer
from litlora.data.conversations import Conversation, Document
from litlora.data.turns import TurnRenderer

# Each answer is rendered with all that precedes it, so the time grows with the square of this.
MAX_MESSAGES = 1000
# The tokenizer needs over a hundred bytes for each character that it is given at once.
PIECE_CHARACTERS = 250_000


class Sample(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # In characters.
    answer_start: int = 0  # Of the first answer, also where the prompt is trained.


class Rendered(NamedTuple):
    samples: list[Sample]
    prompt: str | None  # What the first answer answers. None for plain text, whose samples are its pieces.
    whole: bool = True  # False if later turns were left out.
    opening: tuple[int, ...] = ()  # The tokens before the first sample's text.


class Renderer:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, max_length: int, mask_prompt: bool) -> None:
        self.tokenizer, self.max_length, self.mask_prompt = tokenizer, max_length, mask_prompt
        self.turns = TurnRenderer(template, tokenizer)
        self._trimmer = AnswerTrimmer(template, tokenizer)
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

    def render(self, content: Conversation | Document) -> Rendered:
        return self._document(content) if isinstance(content, Document) else self._conversation(content)

    def _document(self, document: Document) -> Rendered:
        opening = tuple(self.tokenizer.opening(document.text))
        eos = "" if document.text.rstrip().endswith(self._stops) else self.tokenizer.eos
        text = document.text + eos
        if not document.answer_start:
            return Rendered([Sample(piece, [(0, len(piece))]) for piece in _pieces(text)], None, opening=opening)
        spans = [(document.answer_start, len(text if eos else text.rstrip()))]
        return Rendered(
            [Sample(self._clip(text), spans, document.answer_start)], text[: document.answer_start], opening=opening
        )

    def _conversation(self, conversation: Conversation) -> Rendered:
        messages, tools, answers = conversation
        messages = list(map(self._trimmer.trim, messages))
        samples = self._samples(Conversation(messages, tools, answers), self.max_length)
        reached = answers[: sum(len(sample.spans) for sample in samples)]
        if reached:
            self._check_nothing_dropped(Conversation(messages[: reached[-1] + 1], tools, reached))
        samples = [
            Sample(self._clip(text), spans if self.mask_prompt else [(0, len(text))], spans[0][0])
            for text, spans, _ in samples
        ]
        prompt = "\0".join([message["content"].strip() for message in messages[: answers[0]]])
        return Rendered(samples, prompt, whole=reached == answers)

    def _samples(self, conversation: Conversation, max_length: int | None) -> list[Sample]:
        """An answer joins the sample before it if its prompt begins with that sample, and otherwise starts its own."""
        messages, tools, answers = conversation
        samples: list[Sample] = []
        next_count = 4 * (max_length or 0)  # Counting tokens is slow, so wait until a prompt could be too long.
        for index in answers:
            if index >= MAX_MESSAGES:
                break
            prompt, answer, tail = self.turns.render(messages[:index], messages[index], tools)
            spans = [(len(prompt), len(prompt) + len(answer))]
            if samples and prompt.startswith(samples[-1].text[: samples[-1].spans[-1][1]]):
                spans = samples.pop().spans + spans
            samples.append(Sample(prompt + answer + tail, spans))
            if max_length and len(prompt) > next_count and index != answers[-1]:
                if len(self.tokenizer.encode(self._clip(prompt))) >= max_length:
                    break
                next_count = len(prompt) * 5 // 4
        return samples

    def _clip(self, text: str) -> str:
        """Enough of the text to overflow an example, so that a huge row costs no more than a long one."""
        size = 8 * self.max_length + 4096
        # The margin keeps the tokens that the cut changes away from those that are used.
        while size < len(text) and len(self.tokenizer.encode(text[:size])) < self.max_length + 256:
            size *= 2
        return text[:size]

    def _check_nothing_dropped(self, conversation: Conversation) -> None:
        """Render a stand-in with a unique word for each text, once for each shape of conversation.

        Searching for the real text would fail both ways: templates rewrite it, and "Yes" is found anywhere.
        """
        messages, tools, answers = conversation
        shape = (bool(tools), *answers, *map(_shape, messages))
        if shape not in self._dropped:
            stand_in, words = _stand_in(conversation)
            text = "".join(sample.text for sample in self._samples(stand_in, None))
            if len(self._dropped) > 4096:
                self._dropped.clear()
            self._dropped[shape] = " and ".join(dict.fromkeys(words[word] for word in words if word not in text))
            self.template_ids |= self.turns.added_ids(text)
        if dropped := self._dropped[shape]:
            raise TemplateRefusal(f"drops {dropped}")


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


def _stand_in(conversation: Conversation) -> tuple[Conversation, dict[str, str]]:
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
            functions = ({"name": word("tool calls"), "arguments": {"x": word("tool calls")}} for _ in calls)
            yield "tool_calls", [call | {"function": function} for call, function in zip(calls, functions, strict=True)]

    messages = [message | dict(replaced(index, message)) for index, message in enumerate(conversation.messages)]
    tools = conversation.tools and [
        tool | {"function": tool["function"] | {"name": word("the list of tools")}} for tool in conversation.tools
    ]
    return Conversation(messages, tools, conversation.answers), words
