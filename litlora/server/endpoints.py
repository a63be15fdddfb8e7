"""Chat completions and completions: from a body to the engine's requests, and from its updates to choices."""

import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from litlora.chat_format.replies import ReplyParser
from litlora.chat_format.template import variables_read
from litlora.errors import InputError
from litlora.generation.engine import Request
from litlora.inference.answers import answer_text
from litlora.inference.llm import LLM
from litlora.inference.prompts import Prompt, TooLong, encode
from litlora.options.inference import SamplingOptions
from litlora.server.protocol import MAX_CHOICES, APIError, Body, ChatBody, CompletionBody, read_body
from litlora.server.worker import Update

Json = dict[str, Any]

_LOWEST_LOG_PROB = -9999.0  # OpenAI's, as JSON has no infinity
_PROMPT_END_TOKENS = 32
# A byte-level vocabulary spells visible bytes as themselves, and numbers the others from 256.
_INVISIBLE = [byte for byte in range(256) if not chr(byte).strip() or not chr(byte).isprintable()]
_BYTE_LEVEL = dict(enumerate(_INVISIBLE, start=256))


class _Scored(NamedTuple):
    token: int
    text: str
    log_prob: float


def find_model(models: Mapping[str, LLM], name: str) -> LLM:
    """A name is only ever a key here, never a path."""
    if name not in models:
        raise APIError(404, f"There is no model {name!r:.100}. Use one of {list(models)}.", "model_not_found", "model")
    return models[name]


class Endpoint:
    """One HTTP request. Creating it checks and tokenises everything, so it belongs in a thread."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    body: Body

    def __init__(self, llm: LLM, prompts: Sequence[Prompt], most: int | None, top: int | None, context: int) -> None:
        body, self._tokenizer = self.body, llm.tokenizer
        self.prompt_tokens, longest = sum(len(p.tokens) for p in prompts), max(len(p.tokens) for p in prompts)
        if longest + (1 if most is None else most) > context:
            asked = f"The prompt has {longest:,} tokens" + (f" and the answer may have {most:,}" if most else "")
            raise _too_long(f"{asked}, but the context is {context:,}. Shorten the prompt or the answer.")
        options = SamplingOptions(
            max_new_tokens=context - longest if most is None else most,
            seed=None if body.seed is None else body.seed % 2**64,
            top_p=max(body.top_p, 1e-9),
            **body.model_dump(include={"temperature", "top_k", "min_p", "repetition_penalty"}),
        )
        stops, ids = [body.stop] if isinstance(body.stop, str) else body.stop, llm.tokenizer.stop_ids
        self.requests = [
            Request(prompt.tokens, options, ids, number, top, llm.model, answer_text(llm.tokenizer, prompt, stops))
            for prompt in prompts
            for number in range(body.n)
        ]

    def opening(self) -> list[Json]:
        """The choices of a stream's first chunks."""
        return []

    def chunks(self, update: Update) -> list[Json]:
        """The choices of the chunks that stream this update."""
        raise NotImplementedError

    def whole(self, update: Update) -> Json:
        """The choice of an update that holds a complete answer."""
        raise NotImplementedError

    def _scored(self, update: Update) -> Iterator[tuple[_Scored, list[_Scored]]]:
        """Each token but a stop token, with the likeliest in its place."""
        anchor = self._tokenizer.encode("a")[-1:]  # Alone, a token would lose its space in SentencePiece.
        start = len(self._tokenizer.decode(anchor))

        def scored(token: int, value: float) -> _Scored:
            return _Scored(token, self._tokenizer.decode([*anchor, token])[start:], max(value, _LOWEST_LOG_PROB))

        for token, log_probs in zip(update.tokens, update.log_probs, strict=True):
            if token not in self._tokenizer.stop_ids:
                yield scored(token, log_probs.chosen), [scored(*each) for each in log_probs.likeliest]


class Chat(Endpoint):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    body: ChatBody

    def __init__(self, content: bytes, models: Mapping[str, LLM], context: int) -> None:
        body, sent = read_body(ChatBody, content)
        self.body = body
        llm = find_model(models, body.model)
        tools = sent["tools"] if body.tools and body.tool_choice != "none" else None
        if body.top_logprobs is not None and not body.logprobs:
            raise APIError(400, "top_logprobs needs logprobs to be true.", "invalid_value", "top_logprobs")
        if body.max_tokens and body.max_completion_tokens:
            raise APIError(400, "Give max_completion_tokens or max_tokens, not both.", "invalid_value", "max_tokens")
        template = llm.tokenizer.template.source if llm.tokenizer.template else ""
        variables = body.chat_template_kwargs.model_dump(exclude_none=True)
        variables |= body.model_dump(include={"reasoning_effort"}, exclude_none=True)
        if unread := next((name for name in variables if name not in variables_read(template)), None):
            raise APIError(400, f"This model's chat template has no {unread}.", "unsupported_parameter", unread)
        try:
            prompt = encode(llm.source, sent["messages"], tools, variables)
        except TooLong as error:
            raise _too_long(str(error)) from None
        except InputError as error:
            raise APIError(400, str(error), "invalid_value", "messages") from None
        top = body.top_logprobs or 0 if body.logprobs else None
        super().__init__(llm, [prompt], body.max_completion_tokens or body.max_tokens, top, context)
        prompt_end = llm.tokenizer.decode(prompt.tokens[-_PROMPT_END_TOKENS:])
        self._parsers = [ReplyParser(template, prompt_end, tools) for _ in self.requests]

    def opening(self) -> list[Json]:
        return [_choice(index, delta={"role": "assistant", "content": ""}) for index in range(len(self.requests))]

    def chunks(self, update: Update) -> list[Json]:
        pieces = self._parsers[update.choice].add(update.text, final=bool(update.finish_reason))
        calls = self._calls(update)
        deltas: list[Json] = [{kind: text} for kind, text in pieces]
        deltas += [{"tool_calls": [{"index": index} | call]} for index, call in enumerate(calls)]
        log_probs = self._log_probs(update)
        chunks = [_choice(update.choice, delta=delta) for delta in deltas or ([{}] if log_probs else [])]
        if chunks:
            chunks[0]["logprobs"] = log_probs
        return chunks + ([_choice(update.choice, _reason(update, calls), delta={})] if update.finish_reason else [])

    def whole(self, update: Update) -> Json:
        message: Json = {"role": "assistant", "content": "", "refusal": None}
        for kind, text in self._parsers[update.choice].add(update.text, final=True):
            message[kind] = message.get(kind, "") + text
        if calls := self._calls(update):
            message |= {"content": message["content"] or None, "tool_calls": calls}
        return _choice(update.choice, _reason(update, calls), message=message, logprobs=self._log_probs(update))

    def _calls(self, update: Update) -> list[Json]:
        calls = self._parsers[update.choice].calls[: None if self.body.parallel_tool_calls else 1]
        functions = ({"name": name, "arguments": json.dumps(values, ensure_ascii=False)} for name, values in calls)
        return [{"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": each} for each in functions]

    def _log_probs(self, update: Update) -> Json | None:
        def entry(scored: _Scored) -> Json:
            spelt = self._tokenizer.backend.id_to_token(scored.token) or ""  # A head may have spare rows.
            return {"token": scored.text, "logprob": scored.log_prob, "bytes": list(_bytes_of(scored.text, spelt))}

        if not self.body.logprobs:
            return None
        content = [entry(chosen) | {"top_logprobs": list(map(entry, top))} for chosen, top in self._scored(update)]
        return {"content": content, "refusal": None}


class Completion(Endpoint):
    """A prompt is continued as it is, with no chat template."""

    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    body: CompletionBody

    def __init__(self, content: bytes, models: Mapping[str, LLM], context: int) -> None:
        self.body = body = read_body(CompletionBody, content)[0]
        llm = find_model(models, body.model)
        is_one = isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int)
        given: Sequence[Any] = [body.prompt] if is_one else body.prompt
        if len(given) * body.n > MAX_CHOICES:
            raise APIError(400, f"A request may ask for {MAX_CHOICES} answers at most.", "invalid_value", "prompt")
        prompts = [Prompt(_tokens(llm, prompt, context), continues_text=True) for prompt in given]
        super().__init__(llm, prompts, body.max_tokens, body.logprobs, context)
        self._offsets = [len(prompt) if isinstance(prompt, str) else 0 for prompt in given for _ in range(body.n)]

    def chunks(self, update: Update) -> list[Json]:
        return [self.whole(update)] if update.text or update.log_probs or update.finish_reason else []

    def whole(self, update: Update) -> Json:
        if self.body.logprobs is None:
            return _choice(update.choice, update.finish_reason, text=update.text)
        log_probs: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for chosen, top in self._scored(update):
            likeliest = {each.text: each.log_prob for each in (*top, chosen)}
            row = chosen.text, chosen.log_prob, likeliest, self._offsets[update.choice]
            for column, cell in zip(log_probs.values(), row, strict=True):
                column.append(cell)
            self._offsets[update.choice] += len(chosen.text)
        return _choice(update.choice, update.finish_reason, text=update.text, logprobs=log_probs)


def _tokens(llm: LLM, prompt: str | list[int], context: int) -> list[int]:
    if isinstance(prompt, str):
        try:
            prompt.encode()
        except UnicodeEncodeError:
            raise APIError(400, "The prompt is not valid Unicode.", "invalid_value", "prompt") from None
        if llm.tokenizer.has_more_tokens(prompt, context):
            raise _too_long(f"The prompt has more tokens than the context of {context:,}. Shorten it.")
        prompt = llm.tokenizer.opening(prompt) + llm.tokenizer.encode(prompt)
    if not prompt or min(prompt) < 0 or max(prompt) >= llm.model.vocab_size:
        raise APIError(400, "The prompt is empty, or has a token that the model lacks.", "invalid_value", "prompt")
    return prompt


def _bytes_of(text: str, spelt: str) -> bytes:
    """A token that holds part of a character has no text, so its bytes come from its spelling in the vocabulary."""
    if "\ufffd" not in text or "\ufffd" in spelt:
        return text.encode()
    if fallback := re.fullmatch(r"<0x(\w\w)>", spelt):
        return bytes.fromhex(fallback[1])
    return spelt.translate(_BYTE_LEVEL).encode("latin-1", "replace")


def _choice(index: int, finish_reason: str | None = None, **fields: object) -> Json:
    return {"index": index, "logprobs": None, "finish_reason": finish_reason} | fields


def _reason(update: Update, calls: Sequence[Json]) -> str | None:
    return "tool_calls" if calls and update.finish_reason == "stop" else update.finish_reason


def _too_long(message: str) -> APIError:
    return APIError(400, message, "context_length_exceeded")
