"""Splitting an assistant's reply into reasoning, content and tool calls while it is being generated."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

from litlora.chat_format.tool_calls import CALL_OPENERS, THOUGHTS, Call, split_calls

Piece = tuple[Literal["reasoning_content", "content"], str]

_PLAIN_THOUGHT = {"Reasoning:\n": "\n\nAnswer:\n"}  # Ordinary words, so they count only where the template has them
# gpt-oss and Muse write a reply as several messages, each with a header that says whom it is for.
_HEADER_START, _HEADER_END, _MESSAGE_ENDS = "<|start|>assistant", "<|message|>", ("<|end|>", "<|eom|>")


class ReplyParser:
    """Gives text out once it can't be the start of a marker, so the result does not depend on how the text was cut.

    Tool calls are parsed when the reply is complete. What then turns out to be none is content.
    """

    def __init__(self, template: str, prompt_end: str, tools: Sequence[Mapping[str, Any]] | None) -> None:
        self.calls: list[Call] = []
        self._tools, self._held, self._trim, self._has_content = tools, "", False, False
        self._thoughts = THOUGHTS | (_PLAIN_THOUGHT if '"Reasoning:\\n"' in template else {})
        self._has_headers = prompt_end.endswith(_HEADER_START)
        self._state = "header" if self._has_headers else "start"
        self._closers: Collection[str] = _MESSAGE_ENDS if self._has_headers else ()
        for opener, closer in THOUGHTS.items():
            if prompt_end.rstrip().endswith(opener):  # Some templates open the reasoning themselves.
                self._state, self._closers, self._trim = "reasoning_content", [closer], True

    def add(self, text: str, final: bool = False) -> list[Piece]:
        self._held += text
        pieces: list[Piece] = []
        state = None
        while state != self._state:
            state = self._state
            if state == "start":
                self._read_start(final)
            elif state == "header":
                self._read_header(final)
            elif state != "calls":
                pieces += self._read_text("content" if state == "content" else "reasoning_content", final)
        self._has_content |= any(kind == "content" and text for kind, text in pieces)
        if final and self._state == "calls":
            self.calls, rest = split_calls(self._held, self._tools)
            pieces.append(("content", "\n" + rest if self.calls and rest and self._has_content else rest))
        return [piece for piece in pieces if piece[1]]

    def _read_start(self, final: bool) -> None:
        text = self._held.lstrip()
        if opener := next(filter(text.startswith, self._thoughts), None):
            self._held, self._trim = text.removeprefix(opener), True
            self._state, self._closers = "reasoning_content", [self._thoughts[opener]]
        elif self._tools and text.startswith("{"):  # Llama 3 writes a call as a bare object.
            self._state, self._held = "calls", text if self._trim else self._held
        elif final or not any(opener.startswith(text) for opener in self._thoughts):
            self._state, self._closers = "content", ()

    def _read_header(self, final: bool) -> None:
        header, found, body = self._held.partition(_HEADER_END)
        if not found:
            if final and not header.lstrip().startswith(("<|", "to=")):
                self._state = "content"
            return
        recipient = (re.findall(r"to=([\w.-]+)", header) or ["user"])[0]
        if recipient not in ("user", "self"):
            self._state = "calls"
        else:
            is_thought = recipient == "self" or "<|channel|>analysis" in header
            self._state, self._held, self._trim = "reasoning_content" if is_thought else "content", body, is_thought

    def _read_text(self, kind: Literal["reasoning_content", "content"], final: bool) -> list[Piece]:
        text = self._held.lstrip() if self._trim else self._held
        markers = [*self._closers, *(CALL_OPENERS if self._tools and kind == "content" else ())]
        if found := [(text.index(marker), marker) for marker in markers if marker in text]:
            place, marker = min(found)
            said = text[:place].rstrip()
            if marker in self._closers:
                self._state, self._held = "header" if self._has_headers else "start", text[place + len(marker) :]
            else:
                self._state, self._held = "calls", text[len(said) :]
            self._trim = True
            return [(kind, said)]
        partial = (size for marker in markers for size in range(1, len(marker)) if text.endswith(marker[:size]))
        # Spaces wait too, since those before a marker are dropped.
        said = text if final or not markers else text[: len(text) - max(partial, default=0)].rstrip()
        self._held, self._trim = text[len(said) :], self._trim and not said
        return [(kind, said)]
