"""Generating text answers to encoded prompts."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from litlora.chat_format.tokenizer import Tokenizer
from litlora.generation.engine import Engine, Request
from litlora.generation.sampling import AnswerText
from litlora.inference.prompts import Prompt
from litlora.options.inference import SamplingOptions

_CONTEXT_TOKENS = 4  # Of the prompt, to decode the answer's start. A character takes at most this many.


@dataclass(frozen=True)
class GenerationRequest:
    prompt: Prompt
    max_new_tokens: int
    number: int = 0  # With the seed, it gives each request its own random stream


def answer_text(tokenizer: Tokenizer, prompt: Prompt, stops: Collection[str]) -> AnswerText:
    return AnswerText(tokenizer, stops, prompt.tokens[-_CONTEXT_TOKENS:] if prompt.continues_text else (), prompt.skip)


class AnswerBatch:
    """Answers that are generated while they are read, either in pieces or `finished`."""

    def __init__(
        self, engine: Engine, tokenizer: Tokenizer, requests: Sequence[GenerationRequest], options: SamplingOptions
    ) -> None:
        self.answers = [answer_text(tokenizer, request.prompt, options.stop_texts) for request in requests]
        limited = {most: replace(options, max_new_tokens=most) for most in {r.max_new_tokens for r in requests}}
        self._engine = engine
        self._requests = [
            Request(each.prompt.tokens, limited[each.max_new_tokens], tokenizer.stop_ids, each.number, text=answer)
            for each, answer in zip(requests, self.answers, strict=True)
        ]

    def __iter__(self) -> Iterator[tuple[int, str]]:
        """Each new piece of text, with its answer's index."""
        generations, given = list(map(self._engine.add, self._requests)), [0] * len(self.answers)
        with self._engine.cancelling(generations):
            while any(generation.finish_reason is None for generation in generations):
                self._engine.step()
                for row, (generation, answer) in enumerate(zip(generations, self.answers, strict=True)):
                    if generation.error is not None:
                        raise generation.error
                    if text := answer.text[given[row] :]:
                        given[row] += len(text)
                        yield row, text

    def finished(self) -> Iterator[AnswerText]:
        """In order, each as soon as it is complete."""
        for _, answer in zip(self._engine.run(list(map(self._engine.add, self._requests))), self.answers, strict=True):
            yield answer
