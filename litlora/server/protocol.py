"""OpenAI's requests, as far as we implement them, and its errors."""

import json
from typing import Annotated, Any, Literal, TypeVar

from fastapi import Response
from pydantic import BaseModel, ConfigDict, Field, ValidationError

MAX_NESTING = 64
MAX_CHOICES = 128

# Parameters that we don't implement, at the values that ask for nothing. Some clients always send these.
_NEUTRAL: dict[str, list[object]] = {
    "best_of": [1],
    "echo": [False],
    "frequency_penalty": [0],
    "logit_bias": [{}],
    "modalities": [["text"]],
    "presence_penalty": [0],
    "response_format": [{"type": "text"}],
    "service_tier": ["auto", "default"],
    "store": [False],
}
_LABELS = ("user", "safety_identifier", "prompt_cache_key")  # They say who is asking, and change no answer.

Stop = Annotated[str, Field(min_length=1, max_length=256)]


class APIError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        return json_response(self.body, self.status)


def json_response(body: object, status: int = 200) -> Response:
    """In ASCII, since an error may quote text that is not valid Unicode."""
    return Response(json.dumps(body), status, media_type="application/json")


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Function(_Strict):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: Literal[False] | None = None


class Tool(_Strict):
    type: Literal["function"]
    function: Function


class Message(_Strict):
    model_config = ConfigDict(extra="allow")  # Clients send an earlier reply back with all of its fields.

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[dict[str, Any]] | None = None


class TemplateVariables(_Strict):
    enable_thinking: bool | None = None


class Body(_Strict):
    """What both endpoints take. The last three are not OpenAI's, and have the names that vLLM gives them."""

    model: str
    max_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=4)] = []
    stream: bool = False
    stream_options: StreamOptions | None = None
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int | None = Field(None, ge=1)
    min_p: float = Field(0, ge=0, le=1)
    repetition_penalty: float = Field(1, ge=0.01, le=100)


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1, max_length=4096)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0, le=20)
    tools: list[Tool] = Field([], max_length=128)
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: TemplateVariables = TemplateVariables()


class CompletionBody(Body):
    prompt: str | list[str] | list[int] | list[list[int]]
    max_tokens: int = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0, le=5)


_B = TypeVar("_B", bound=Body)


def read_body(kind: type[_B], content: bytes) -> tuple[_B, dict[str, Any]]:
    """Checked, and as it was sent: the order of a tool's keys shows in the prompt."""
    too_deep = APIError(400, f"The request is nested more than {MAX_NESTING} levels deep.")
    try:
        sent = json.loads(content)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise APIError(400, f"The request is not valid JSON: {error!s:.200}.") from None
    if not isinstance(sent, dict):
        raise APIError(400, "The request must be a JSON object.")
    level: list[Any] = [sent]
    for _ in range(MAX_NESTING):
        children = (child for each in level for child in (each.values() if isinstance(each, dict) else each))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise too_deep
    given = {name: value for name, value in sent.items() if value is not None and value not in _NEUTRAL.get(name, ())}
    if unknown := next((name for name in given if name not in (*kind.model_fields, *_LABELS)), None):
        raise APIError(400, f"This server does not implement {unknown!r:.100}.", "unsupported_parameter", unknown[:100])
    try:
        body = kind.model_validate({name: value for name, value in given.items() if name not in _LABELS})
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        place = ".".join(map(str, first["loc"][:1] if first["loc"][:1] in [("stop",), ("prompt",)] else first["loc"]))
        raise APIError(400, f"Can't use {place!r:.100}. {first['msg']}.", "invalid_value", place[:100]) from None
    if body.stream_options and not body.stream:
        raise APIError(400, "stream_options needs stream to be true.", "invalid_value", "stream_options")
    return body, sent
