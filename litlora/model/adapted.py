"""One decoder with several adapters: those of a server, or a training run's reference model."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from litlora.batch import Batch
from litlora.model.config import LoRAConfig
from litlora.model.gpt import GPT, TrainedTokens
from litlora.model.lora import LayerAdapter, LoRALinear, switched_to

_locks: weakref.WeakKeyDictionary[GPT, threading.Lock] = weakref.WeakKeyDictionary()  # Threads may share a decoder.


class AdaptedModel:
    """A decoder that runs a frozen adapter, or none, in place of its own. It is called as the decoder is.

    It gives no gradients and has no dropout. Whatever does not depend on the adapter is read from the decoder.
    """

    def __init__(
        self, decoder: GPT, lora: LoRAConfig, layers: Mapping[str, LayerAdapter], tokens: TrainedTokens | None
    ) -> None:
        self.decoder, self.lora, self.tokens = decoder, lora, tokens
        self.vocab_size = lora.vocab_size(decoder.config)
        named = dict.fromkeys(decoder.adapted_layers(), LayerAdapter({})) | dict(layers)
        self._layers: dict[Any, LayerAdapter] = {decoder.get_submodule(name): each for name, each in named.items()}
        self._lock = _locks.setdefault(decoder, threading.Lock())

    @classmethod
    def of(cls, decoder: GPT, like: GPT, value: Callable[[str], Tensor]) -> "AdaptedModel":
        """With the kind of adapter that `like` has, which may be on the meta device. `value` gives its parameters."""

        def values(path: str) -> dict[str, Tensor]:
            parameters = like.get_submodule(path).named_parameters()
            return {name: value(f"{path}.{name}") for name, parameter in parameters if parameter.requires_grad}

        layers = {path: layer.frozen_adapter(values(path)) for path, layer in like.adapted_layers().items()}
        return cls(decoder, like.lora, layers, None if like.tokens is None else _frozen_tokens(like, values("tokens")))

    @classmethod
    def frozen_copy(cls, model: GPT) -> "AdaptedModel":
        """With its adapter as it is now, however it trains on. Every rank must call this, and holds all of the copy."""
        _require_frozen_weights(model)
        return cls.of(model, model, lambda name: _unsharded_copy(model.get_parameter(name)))

    @classmethod
    def without_adapter(cls, model: GPT) -> "AdaptedModel":
        """Trained tokens keep the rows that they have now, as new ones have no others. Every rank must call this."""
        _require_frozen_weights(model)
        rows = {} if model.tokens is None else {name: _unsharded_copy(p) for name, p in model.tokens.named_parameters()}
        return cls(model, LoRAConfig(tokens=model.lora.tokens), {}, _frozen_tokens(model, rows) if rows else None)

    @classmethod
    def between_steps(cls, model: GPT, cast: bool) -> "AdaptedModel":
        """For generating with a training model's own adapter, until that next changes.

        DoRA's gains are computed only once. With `cast`, so are A and B, which then must not be sharded.
        """

        def adapter(layer: LoRALinear) -> LayerAdapter:
            if layer.cast or not cast:
                return LayerAdapter(layer.adapted)
            return layer.frozen_adapter({name: p.detach() for name, p in layer.named_parameters() if p.requires_grad})

        return cls(
            model, model.lora, {name: adapter(each) for name, each in model.adapted_layers().items()}, model.tokens
        )

    @torch.no_grad()
    def __call__(self, batch: Batch, *caches: Any) -> Tensor:
        with self.switched_on():
            return self.decoder(batch if batch.dropout_keys is None else replace(batch, dropout_keys=None), *caches)

    @contextlib.contextmanager
    def switched_on(self) -> Iterator[None]:
        """The decoder itself runs this adapter in here. That is for passes without gradients or dropout."""
        decoder = self.decoder
        with self._lock, switched_to(self._layers):
            own = decoder.tokens, decoder.vocab_size
            decoder.tokens, decoder.vocab_size = self.tokens, self.vocab_size
            try:
                yield
            finally:
                decoder.tokens, decoder.vocab_size = own

    def __getattr__(self, name: str) -> Any:
        return getattr(super().__getattribute__("decoder"), name)

    def adapted_layers(self) -> dict[str, LoRALinear]:
        adapted = {layer for layer, adapter in self._layers.items() if adapter.parts}
        return {name: layer for name, layer in self.decoder.named_modules() if layer in adapted}

    def release(self) -> None:
        """Free the adapter."""
        self._layers, self.tokens = {}, None


Model = GPT | AdaptedModel


def _require_frozen_weights(model: GPT) -> None:
    if model.lora.every_weight:
        raise ValueError("Full fine-tuning changes the weights themselves, so there is no adapter to switch.")


def _unsharded_copy(parameter: Tensor) -> Tensor:
    return (parameter.full_tensor() if isinstance(parameter, DTensor) else parameter).detach().clone()


def _frozen_tokens(like: GPT, rows: Mapping[str, Tensor]) -> TrainedTokens:
    with torch.device("meta"):
        tokens = TrainedTokens(like.lora.tokens, like.config)
    tokens.load_state_dict(rows, assign=True)
    # A stage of a pipeline may hold only one of the two.
    tokens.ids = tokens.ids.to(next((each.device for each in rows.values() if not each.is_meta), "cpu"))
    return tokens.requires_grad_(False)
