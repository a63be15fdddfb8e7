"""A loaded model, as `litlora.load` returns it, and a conversation with one."""

import copy
import functools
import sys
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from litlora.adapters.new_tokens import starting_rows, unknown_tokens
from litlora.adapters.peft import CONFIG_FILE, StoredAdapter
from litlora.chat_format.tokenizer import Tokenizer
from litlora.chat_format.tool_calls import find_calls
from litlora.errors import CheckpointError, OptionError
from litlora.generation.engine import Engine, max_length
from litlora.generation.sampling import AnswerText
from litlora.generation.scoring import endings, predict
from litlora.inference.answers import AnswerBatch, GenerationRequest
from litlora.inference.classify import classify
from litlora.inference.device_map import DeviceMap, ModelValues, SharedWeights, choose_device_map, empty_model
from litlora.inference.prompts import Messages, Prompt, TooLong, Tools, encode
from litlora.inference.source import ModelSource
from litlora.model.adapted import AdaptedModel
from litlora.model.config import Dtypes, LoRAConfig
from litlora.model.fast_paths import Case, FastPaths
from litlora.model.gpt import GPT
from litlora.options.inference import ModelOptions, SamplingOptions
from litlora.options.keywords import SamplingKeywords
from litlora.options.parser import PathLike, check_options
from litlora.output import wrapped
from litlora.parallel.devices import Devices, release_memory
from litlora.planner.hardware import GIB, free_bytes, native_precision
from litlora.runs.folder import trained_folder

_USABLE_FRACTION = 0.9  # Of the free memory. The rest is left for fragmentation and the libraries' workspaces.


class LLM:
    """The methods that generate take the options of `SamplingOptions`, as `litlora generate --help all` lists them."""

    def __init__(self, source: ModelSource, options: ModelOptions) -> None:
        self.source, self._options = source, options
        devices = _devices(options)
        self._checkpoint = source.checkpoint.with_weights(options.access_token)
        self._dtypes = Dtypes.of(options.precision or native_precision(devices[0]))
        self._quantize = None if options.quantize == "none" else options.quantize or source.quantize
        model, values = self._empty(source.adapter)
        for device in devices:
            FastPaths(Case.on(device, model), _say, training=False)
        self._weights = SharedWeights(
            self._checkpoint, self._dtypes, self._quantize, _device_map(model, devices, options)
        )
        if not (self.device_map.is_on_one_device or options.stream_layers):
            _say(self.device_map.describe())
        self._model = self._weights.attach(model, values)

    def __repr__(self) -> str:
        stored = self.source.adapter if self._model.lora != LoRAConfig() else None
        adapter = f" with the adapter {stored.folder}" if stored else ""
        return f"<LLM {self._checkpoint.source.name}{adapter}. {self.device_map.describe()}>"

    @property
    def model(self) -> AdaptedModel:
        if self._weights.released:
            raise OptionError("This model was unloaded. Call litlora.load again.")
        return self._model

    @property
    def tokenizer(self) -> Tokenizer:
        return self.source.tokenizer

    @property
    def device_map(self) -> DeviceMap:
        return self._weights.device_map

    @property
    def base(self) -> "LLM":
        """This model with its adapter off. It shares the weights, and keeps the adapter's prompt format.

        Tokens that the adapter added have the rows that they had before training.
        """
        base, checkpoint = copy.copy(self), self._checkpoint
        tokens = sorted({*self.model.lora.tokens, *range(checkpoint.config.vocab_size, self.model.vocab_size)})
        added = unknown_tokens(tokens, self.tokenizer, checkpoint.source.folder) if tokens else {}
        if added:
            model = checkpoint.empty_model(LoRAConfig(tokens=tuple(added)), self._dtypes, self._quantize)
            base._model = self._weights.attach(model, ModelValues(starting_rows(checkpoint, added)))
        else:
            base._model = self._attach(None)
        return base

    def generate(
        self,
        prompt: str | Messages,
        max_new_tokens: int = SamplingOptions.max_new_tokens,
        temperature: float = SamplingOptions.temperature,
        top_k: int | None = SamplingOptions.top_k,
        top_p: float = SamplingOptions.top_p,
        seed: int | None = SamplingOptions.seed,
        tools: Tools = None,
        *,
        min_p: float = SamplingOptions.min_p,
        repetition_penalty: float = SamplingOptions.repetition_penalty,
        stop: str | list[str] | None = None,
    ) -> str:
        """Answer a user's text or a list of messages, in the format that was trained."""
        sampling: SamplingKeywords = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
        sampling |= {"repetition_penalty": repetition_penalty, "max_new_tokens": max_new_tokens}
        return "".join(self.stream(prompt, tools=tools, **sampling | {"seed": seed, "stop": stop}))

    def stream(
        self, prompt: str | Messages, *, tools: Tools = None, **sampling: Unpack[SamplingKeywords]
    ) -> Iterator[str]:
        """The answer in pieces, as it is generated. No piece ends inside a character."""
        options = check_options(SamplingOptions, sampling)
        request = GenerationRequest(encode(self.source, prompt, tools), options.max_new_tokens)
        return (text for _, text in AnswerBatch(self.engine(), self.tokenizer, [request], options))

    def generate_batch(
        self,
        prompts: Sequence[str | Messages],
        *,
        tools: Tools = None,
        batch_size: int | None = None,
        **sampling: Unpack[SamplingKeywords],
    ) -> list[str]:
        """Answer many prompts, `batch_size` at once. Unset, that is as many as fit."""
        options = check_options(SamplingOptions, sampling)
        if isinstance(prompts, str) or (batch_size is not None and batch_size < 1):
            raise OptionError("generate_batch takes a list of prompts, and a batch_size of at least 1.")
        encoded = [encode(self.source, prompt, tools) for prompt in prompts]
        requests = [GenerationRequest(prompt, options.max_new_tokens, number) for number, prompt in enumerate(encoded)]
        return [answer.text for answer in self.answers(requests, options, batch_size)]

    def classify(self, prompts: Sequence[str | Messages], labels: Sequence[str] | None = None) -> list[dict[str, Any]]:
        """For each prompt its `label`, `confidence` and all `probabilities`. Without `labels`, the run's are used."""
        return classify(self.model, self.source, prompts, labels)

    def answers(
        self,
        requests: Sequence[GenerationRequest],
        options: SamplingOptions,
        batch_size: int | None,
        tokenizer: Tokenizer | None = None,
    ) -> Iterator[AnswerText]:
        """In order. Another `tokenizer` brings other stop tokens."""
        return AnswerBatch(self.engine(batch_size), tokenizer or self.tokenizer, requests, options).finished()

    def chat(
        self, sys_prompt: str | None = None, *, tools: Tools = None, **sampling: Unpack[SamplingKeywords]
    ) -> "Chat":
        """A conversation that keeps its turns and their KV cache, with the adapter that is loaded now."""
        return Chat(self.engine(), self.source, sys_prompt, tools, check_options(SamplingOptions, sampling))

    def logits(self, sequences: Sequence[Sequence[int]], last: int = 1) -> list[Tensor]:
        """For each sequence of tokens, the (up to `last`, V) logits after its last tokens, in float32 on the CPU."""
        examples = endings([[*tokens, 0] for tokens in sequences], [min(last, len(tokens)) for tokens in sequences])
        found = {i: z.float().cpu() for i, z in predict(self.model, examples, range(len(sequences)), logits=True)}
        return [found[index] for index in range(len(sequences))]

    def engine(self, batch_size: int | None = None) -> Engine:
        """A new one, with empty caches. Its requests may name the `model` of `base`, or of any other adapter here."""
        may_graph = self._options.cuda_graphs and self.device_map.is_on_one_device
        return Engine(
            self.model,
            batch_size=batch_size,
            cached_tokens=self.device_map.cached_tokens,
            state_tokens=self.device_map.state_tokens,
            may_graph=may_graph,
            inference_mode=self.device_map.is_on_one_device and self.device_map.device.type == "cpu",
            say=_say,
        )

    def load_adapter(self, path: PathLike | None, *, check_base: bool = True) -> None:
        """Swap in another adapter of the same base model, with its prompt format. None leaves the plain model.

        Args:
            check_base: Refuse an adapter that was trained on other weights, or that names another base model where it
                does not record its weights.
        """
        adapter = None
        if path is not None:
            adapter = open_adapter(path)
            loaded = self.source.adapter
            names = [self._checkpoint.source.name, loaded and loaded.base_model]
            if check_base and adapter.base_model not in names and adapter.base_digest != self._checkpoint.digest:
                raise CheckpointError(
                    f"{path} was trained on {adapter.base_model}, but the loaded model is {names[0]}. "
                    "Use litlora.load for it, or pass check_base=False if they are the same."
                )
            if not check_base or (loaded and loaded.is_redirected and loaded.base_digest == adapter.base_digest):
                adapter = replace(adapter, is_redirected=True)
        source = ModelSource.of(self.source.checkpoint, adapter)
        if adapter and self._options.quantize is None and source.quantize != self._quantize:
            raise CheckpointError(
                f"{path} was trained with quantize {source.quantize or 'none'}, but the loaded weights have "
                f"{self._quantize or 'none'}. Use litlora.load for it, or give quantize there to share one format."
            )
        self._model, self.source = self._attach(source.adapter), source
        release_memory()

    def unload(self) -> None:
        """Free the memory, also that of `base`."""
        self._weights.release()
        release_memory()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *error: object) -> None:
        self.unload()

    def _attach(self, adapter: StoredAdapter | None) -> AdaptedModel:
        if self.model.lora == LoRAConfig() and adapter is None:
            return self.model
        return self._weights.attach(*self._empty(adapter))

    def _empty(self, adapter: StoredAdapter | None) -> tuple[GPT, ModelValues]:
        return empty_model(self._checkpoint, adapter, self._dtypes, self._quantize)


class Chat:
    """Each turn is rendered with all earlier ones. The KV cache is reused for the tokens that have not changed."""

    def __init__(
        self, engine: Engine, source: ModelSource, sys_prompt: str | None, tools: Tools, options: SamplingOptions
    ) -> None:
        self.messages: Messages = [{"role": "system", "content": sys_prompt}] if sys_prompt else []
        self.left_out = 0  # The oldest messages, for which the context had no room in the last turn
        self.cut_short = False  # Did a limit end the last answer?
        self._engine, self._source, self._tools, self._options = engine, source, tools, options

    def say(self, message: str | dict[str, Any]) -> str:
        """Add a user's text, or any message such as a tool's result, and return the answer."""
        return "".join(self.stream(message))

    def stream(self, message: str | dict[str, Any]) -> Iterator[str]:
        """As `say`, in pieces. An interrupted answer stays in the conversation as far as it got."""
        if self._engine.model.norm.weight.is_meta:
            raise OptionError("This model was unloaded. Call litlora.load again.")
        asked = {"role": "user", "content": message} if isinstance(message, str) else message
        request = GenerationRequest(
            self._fit_to_context([*self.messages, asked]), self._options.max_new_tokens, len(self.messages)
        )
        batch = AnswerBatch(self._engine, self._source.tokenizer, [request], self._options)
        answer: dict[str, Any] = {"role": "assistant", "content": ""}
        self.messages += [asked, answer]
        for _, text in batch:
            answer["content"] += text
            yield text
        self.cut_short = not batch.answers[0].stopped
        # Templates need the calls in a field of their own, to pair them with their results.
        if self._tools and (calls := find_calls(answer["content"], self._tools)):
            answer |= {"content": "", "tool_calls": [{"name": name, "arguments": values} for name, values in calls]}

    def _fit_to_context(self, messages: Messages) -> Prompt:
        """Encode the messages, dropping as many of the oldest turns as it takes to leave room for an answer."""
        context, kept = max_length(self._source.checkpoint.config), int(messages[0].get("role") == "system")
        room = min(self._options.max_new_tokens, context // 4)
        *earlier, last = [kept, *(i for i in range(kept + 1, len(messages)) if messages[i].get("role") == "user")]

        @functools.cache
        def from_turn(start: int) -> Prompt:
            return encode(self._source, messages[:kept] + messages[start:], self._tools)

        def fits(start: int) -> bool:
            try:
                return len(from_turn(start).tokens) + room <= context
            except TooLong:
                return False

        start = kept if earlier and fits(kept) else [*earlier, last][bisect_left(earlier, True, key=fits)]
        self.left_out = start - kept
        return from_turn(start)


def open_adapter(path: PathLike) -> StoredAdapter:
    folder = trained_folder(path)
    if not (folder / CONFIG_FILE).exists():
        raise CheckpointError(f"{path} is not an adapter: it has no {CONFIG_FILE}. Name a run's folder.")
    return StoredAdapter.open(folder)


def _say(line: str) -> None:
    print(wrapped(line, sys.stderr), file=sys.stderr)


def _devices(options: ModelOptions) -> list[torch.device]:
    chosen = Devices.choose(options.accelerator, options.devices)
    if chosen.type == "cuda":  # From the current one, where graphs are captured.
        first, present = torch.cuda.current_device(), torch.cuda.device_count()
        return [torch.device("cuda", (first + index) % present) for index in range(chosen.count)]
    return [torch.device(f"{chosen.type}:{index}" if index else chosen.type) for index in range(chosen.count)]


def _device_map(model: GPT, devices: list[torch.device], options: ModelOptions) -> DeviceMap:
    def budget(device: torch.device) -> int:
        free = _USABLE_FRACTION * free_bytes(device, len(devices))
        return int(free if options.memory_limit is None else min(free, options.memory_limit * GIB))

    release_memory()
    host = int(_USABLE_FRACTION * free_bytes(torch.device("cpu"), 1)) if devices[0].type == "cuda" else 0
    return choose_device_map(
        model, devices, budget, host, spread=options.devices != "auto", stream=options.stream_layers
    )
