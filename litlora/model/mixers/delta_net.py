"""Gated DeltaNet. Its cache holds a state for each head, and examples fork from their shared prefix's state."""

from collections.abc import Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from litlora.batch import Batch
from litlora.model.block import Block, Mixed
from litlora.model.cache import StateCache
from litlora.model.config import DeltaNetConfig, Dtypes, GPTConfig, LoRAConfig
from litlora.model.layers import Norm, small_linear
from litlora.model.lora import FusedLinear, LoRALinear, frozen
from litlora.model.mixers.recurrent import Convolution, RecurrentBlock
from litlora.ops.scan import gated_delta_rule, gated_delta_step

# The LoRA option that chooses each projection. The two rates are tiny, and some servers drop adapters on them.
_OPTIONS = {"delta_query": "query", "delta_key": "key", "delta_value": "value", "delta_gate": "value"}


class DeltaNetBlock(RecurrentBlock):
    INITIAL_MEANS: ClassVar[dict[str, float]] = Block.INITIAL_MEANS | {"decay_bias": 1.0}

    def _add_mixer(self, config: GPTConfig, index: int, lora: LoRAConfig, dtypes: Dtypes) -> None:
        mixer, width = self.config.mixer, config.width
        assert isinstance(mixer, DeltaNetConfig)
        self._mixer, heads, lora = mixer, mixer.value_heads, lora.choosing(**_OPTIONS, delta_out="projection")
        keys, values = mixer.key_heads * mixer.key_size, heads * mixer.value_size
        self._rows = [keys, keys, values]
        parts = {"delta_query": keys, "delta_key": keys, "delta_value": values}
        if mixer.interleaved:
            parts |= {"delta_gate": values}
            self.delta_qkv = FusedLinear(width, parts, False, lora, dtypes, "delta_qkv", mixer.key_heads)
            self.delta_rates = small_linear(width, {"delta_rates": 2 * heads}, lora, dtypes)
        else:
            self.delta_qkv = FusedLinear(width, parts, False, lora, dtypes, "delta_qkv")
            self.delta_gate = LoRALinear(width, {"delta_gate": values}, False, lora, dtypes)
            self.delta_rates = small_linear(width, {"delta_beta": heads, "delta_decay": heads}, lora, dtypes)
        self.log_decay_rate = frozen(heads, dtype=torch.float32)
        self.decay_bias = frozen(heads, dtype=torch.float32)
        self.convolution = Convolution(sum(self._rows), mixer.taps, dtypes, silu=True)
        self.delta_norm = Norm(mixer.value_size, config, dtypes, kind="rms")
        self.delta_out = LoRALinear(values, {"delta_out": width}, False, lora, dtypes)
        self._states = [self.convolution.tail, ((heads, mixer.key_size, mixer.value_size), torch.float32)]

    def _project(
        self, x: Tensor, cos: Tensor | None, sin: Tensor | None, dropout_keys: Tensor | None
    ) -> tuple[Tensor, ...]:
        qkv, groups = self.delta_qkv(x, dropout_keys), 1
        if self._mixer.interleaved:
            groups = self._mixer.key_heads
            *parts, gate = _ungrouped(qkv, [*self._rows, self._rows[-1]], groups)
            qkv = torch.cat(parts, 1)
        else:
            gate = self.delta_gate(x, dropout_keys)
        beta, decay = _ungrouped(self.delta_rates(x, dropout_keys), [self._mixer.value_heads] * 2, groups)
        log_decay = -self.log_decay_rate.float().exp() * F.softplus(decay.float() + self.decay_bias)
        return qkv, log_decay, beta.sigmoid(), gate

    def _continue(
        self, inputs: Sequence[Tensor], batch: Batch, states: Sequence[Tensor | None], cache: StateCache | None
    ) -> Mixed:
        (qkv, log_decay, beta, gate), (tails, state), mixer = inputs, states, self._mixer
        parts = self.convolution(qkv, batch, tails, cache).split(self._rows, 1)
        heads = mixer.key_heads, mixer.key_heads, mixer.value_heads
        q, k, v = (part.unflatten(1, (count, -1)) for part, count in zip(parts, heads, strict=True))
        if state is not None and cache is not None and cache.decoding:
            return Mixed(gated_delta_step(q, k, v, log_decay, beta, state), (gate,))
        return Mixed(gated_delta_rule(q, k, v, log_decay, beta, batch, state), (gate,))

    def _output(self, mixed: Tensor, dropout_keys: Tensor | None, *gates: Tensor) -> Tensor:
        gate = F.silu(gates[0]) if self._mixer.gate == "silu" else gates[0].sigmoid()
        return self.delta_out(self.delta_norm(mixed).flatten(1) * gate, dropout_keys)


def _ungrouped(x: Tensor, sizes: list[int], groups: int) -> list[Tensor]:
    """Split columns that come in groups, each of which has an equal share of every part."""
    return [part.flatten(1) for part in x.unflatten(1, (groups, -1)).split([size // groups for size in sizes], 2)]
