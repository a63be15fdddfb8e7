"""Answers whose text already holds what the template adds: a reasoning block, or the token that ends the turn."""

import re
from contextlib import suppress

from litlora.checkpoint.messages import Message
from litlora.checkpoint.template import ChatTemplate, TemplateRefusal
from litlora.checkpoint.tokenizer import Tokenizer
from litlora.data.turns import THINK, TurnRenderer

_OPENING, _CLOSING = f"<{THINK}>", f"</{THINK}>"
_INLINE_THOUGHT = re.compile(rf"\s*{_OPENING}(.*?){_CLOSING}\s*", re.DOTALL)


class AnswerTrimmer:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        turns = TurnRenderer(template, tokenizer)
        self._adds_thought = False
        with suppress(TemplateRefusal):
            turns.exchange("Yes")  # Shows which token ends a turn.
            self._adds_thought = turns.exchange(f"{_OPENING}So{_CLOSING}Yes").answer.count(_CLOSING) > 1
        self._stops = tuple(filter(None, map(tokenizer.backend.id_to_token, tokenizer.stop_ids | turns.stop_ids)))

    def trim(self, message: Message) -> Message:
        if message["role"] != "assistant":
            return message
        while (text := message["content"].rstrip()).endswith(self._stops):
            message = message | {"content": text.removesuffix(next(filter(text.endswith, self._stops)))}
        if self._adds_thought and (thought := _INLINE_THOUGHT.match(message["content"])):
            message = message | {"content": message["content"][thought.end() :]}
            if reasoning := (message.get("reasoning_content", "") + thought[1]).strip():
                message["reasoning_content"] = message["thinking"] = reasoning
        return message
