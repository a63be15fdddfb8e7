"""What a template writes for one assistant turn, found by comparing renderings instead of knowing its markers."""

import re
from typing import NamedTuple

from litlora.checkpoint.messages import Message, Tool
from litlora.checkpoint.template import ChatTemplate, TemplateRefusal
from litlora.checkpoint.tokenizer import Tokenizer

THINK = "think"  # The usual tag for reasoning, which some templates open and leave to the model to close.
_PROBE = "litloraprobe"
_OPEN_TAG = re.compile(r"<(\w+)>\s*$")
_WORD = re.compile(r"\w+")


class Turn(NamedTuple):
    prompt: str  # What the model is given at inference.
    answer: str  # What it should write, up to and including the token that stops it.
    tail: str  # What the template writes after that token.


class _Ending(NamedTuple):
    token: str | None
    tail: str


class TurnRenderer:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self.template, self.eos = template, tokenizer.eos
        added = {i: token for i, token in tokenizer.backend.get_added_tokens_decoder().items() if token.content.strip()}
        self._ids = {token.content: i for i, token in added.items()}
        self._special = {token.content for token in added.values() if token.special}
        self._stops = {token.content for i, token in added.items() if i in tokenizer.stop_ids}
        self._longest_first = sorted(self._ids, key=len, reverse=True)
        self._any_token = re.compile("|".join(map(re.escape, self._longest_first)))
        self._ending: _Ending | None = None
        self._closers: tuple[str, ...] = ()

    @property
    def stop_ids(self) -> set[int]:
        """The tokens that have ended an answer so far."""
        return {self._ids[token] for token in self._closers}

    def added_ids(self, text: str) -> set[int]:
        return {self._ids[token] for token in self._any_token.findall(text)}

    def exchange(self, answer: str) -> Turn:
        """The plainest conversation: one prompt and this answer."""
        return self.render([{"role": "user", "content": "Hi"}], {"role": "assistant", "content": answer}, None)

    def render(self, history: list[Message], message: Message, tools: list[Tool] | None) -> Turn:
        prompt = self.template.render(history, tools, add_generation_prompt=True)
        whole = self._finished(history, message, tools)
        written = whole[len(prompt) :] if whole.startswith(prompt) else self._detach(prompt, history, message, tools)
        content = message["content"].strip()
        # A template may trim an answer or respace its reasoning, but every word must survive.
        if content not in written and not set(_WORD.findall(content)) <= set(_WORD.findall(written)):
            raise TemplateRefusal("drops text from an answer")
        self._ending = self._ending or self._find_ending(history, tools)
        return Turn(prompt, *self._close(written, self._ending))

    def _finished(self, history: list[Message], message: Message, tools: list[Tool] | None) -> str:
        return self.template.render([*history, message], tools, add_generation_prompt=False)

    def _around_answer(self, history: list[Message], tools: list[Tool] | None) -> tuple[str, str]:
        rendered = self._finished(history, {"role": "assistant", "content": _PROBE}, tools)
        before, found, after = rendered.rpartition(_PROBE)
        if not found:
            raise TemplateRefusal("drops the assistant's text")
        return before, after

    def _detach(self, prompt: str, history: list[Message], message: Message, tools: list[Tool] | None) -> str:
        """The turn's text, for a template whose finished conversation doesn't begin with its own prompt."""
        thought = ""
        if (tag := _OPEN_TAG.search(prompt[-64:])) and (tag[1] == THINK or f"</{tag[1]}>" in self.template.source):
            thought, message = _finish_thought(message, tag[1])
        before, _ = self._around_answer(history, tools)
        whole = self._finished(history, message, tools)
        if not whole.startswith(before.rstrip()):
            what = "the reasoning" if "reasoning_content" in message or "</" in message["content"] else "an answer"
            raise TemplateRefusal(f"writes {what} in a way that can't follow its own generation prompt")
        # The space between a header and the answer is the model's to write, unless the prompt has got past it.
        spaced = prompt.startswith(before) or prompt[-1:].isspace()
        return thought + whole.removeprefix(before if spaced and whole.startswith(before) else before.rstrip())

    def _find_ending(self, history: list[Message], tools: list[Tool] | None) -> _Ending:
        """The first token after an answer, or a known stop token that follows it directly."""
        _, after = self._around_answer(history, tools)
        found = list(self._any_token.finditer(after))
        found = [match for match in found if match[0] in self._special] or found
        if not found:
            return _Ending(None, after[len(after.rstrip()) :])
        stop = next((match for match in found if match[0] in self._stops), found[0])
        if self._any_token.sub("", after[found[0].end() : stop.start()]):
            stop = found[0]
        return _Ending(stop[0], after[stop.end() :])

    def _close(self, written: str, ending: _Ending) -> tuple[str, str]:
        answer = written.removesuffix(ending.tail)
        if not (ending.token and answer.endswith(self._closers)):
            # A tool call can end in a token of its own.
            last = next(filter(answer.rstrip().endswith, self._longest_first), None) if ending.token else None
            if last is None:
                return answer.removesuffix(self.eos) + self.eos, ""
            answer = answer.rstrip()
            self._closers = tuple({*self._closers, last})
        return answer, written[len(answer) :]


def _finish_thought(message: Message, tag: str) -> tuple[str, Message]:
    """The prompt has opened `<tag>` for reasoning. Return the text up to its close, and the turn without it."""
    closing = f"</{tag}>"
    inline, found, answer = message["content"].rpartition(closing)
    reasoning = message.get("reasoning_content", "")
    if found:
        inline = inline.lstrip().removeprefix(f"<{tag}>").lstrip()
        thought = reasoning + inline + closing + answer[: len(answer) - len(answer.lstrip())]
    else:
        thought = f"{reasoning.strip()}\n{closing}\n\n"
    rest = {key: value for key, value in message.items() if key not in ("reasoning_content", "thinking")}
    return thought, rest | {"content": answer.lstrip()}
