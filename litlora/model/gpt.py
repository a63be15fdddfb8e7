"""The decoder."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from litlora.batch import Batch
from litlora.model.cache import KVCache
from litlora.model.config import Dtypes, GPTConfig, LoRAConfig
from litlora.model.lora import Head, LoRALinear, frozen
from litlora.model.rope import RotaryAngles, Rotation
from litlora.ops.attention import attention
from litlora.ops.gather import gather_rows


class Embedding(nn.Module):
    def __init__(self, config: GPTConfig, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = frozen(config.vocab_size, config.width, dtype=dtype)

    def forward(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.weight)


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.eps = frozen(size, dtype=dtype), eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight.to(x.dtype), self.eps).to(self.weight.dtype)


class SwiGLU(nn.Module):
    def forward(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return F.silu(gate) * up


class Block(nn.Module):
    """Written as the two halves around attention, which hold no per-batch Python values and so compile whole."""

    def __init__(self, config: GPTConfig, window: int | None, lora: LoRAConfig, dtypes: Dtypes) -> None:
        super().__init__()
        width, head_size, eps, dtype = config.width, config.head_size, config.norm_eps, dtypes.weights
        queries, keys = config.heads * head_size, config.kv_heads * head_size
        self.window, self.head_size = window, head_size
        self.attention_norm = RMSNorm(width, eps, dtype)
        self.qkv = LoRALinear(width, {"query": queries, "key": keys, "value": keys}, config.qkv_bias, lora, dtypes)
        self.query_norm = RMSNorm(head_size, eps, dtype) if config.qk_norm else nn.Identity()
        self.key_norm = RMSNorm(head_size, eps, dtype) if config.qk_norm else nn.Identity()
        self.rotation = Rotation()
        self.projection = LoRALinear(queries, {"projection": width}, config.projection_bias, lora, dtypes)
        self.mlp_norm = RMSNorm(width, eps, dtype)
        self.gate_up = LoRALinear(width, dict.fromkeys(("gate", "up"), config.mlp_width), config.mlp_bias, lora, dtypes)
        self.activation = SwiGLU()
        self.down = LoRALinear(config.mlp_width, {"down": width}, config.mlp_bias, lora, dtypes, ends_block=True)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, batch: Batch, cache: KVCache | None, last: bool) -> Tensor:
        """(T, D) -> (T, D). The last block finishes only the picked tokens, as no block needs the others' keys."""
        q, k, v = self.before_attention(x, cos, sin, batch.dropout_keys)
        if cache is not None:
            k, v = cache.extend(k, v)
        attended = attention(q, k, v, batch, self.window).flatten(1)
        if last:
            return self.after_attention(
                gather_rows(x, batch.picked), gather_rows(attended, batch.picked), batch.picked_dropout_keys()
            )
        return self.after_attention(x, attended, batch.dropout_keys)

    def before_attention(self, x: Tensor, cos: Tensor, sin: Tensor, keys: Tensor | None) -> tuple[Tensor, ...]:
        stacked = self.qkv(self.attention_norm(x), keys).split(list(self.qkv.parts.values()), 1)
        q, k, v = (part.unflatten(1, (-1, self.head_size)) for part in stacked)
        # As a view, v would keep the unrotated q and k alive until the backward pass.
        return self.rotation(self.query_norm(q), cos, sin), self.rotation(self.key_norm(k), cos, sin), v.contiguous()

    def after_attention(self, x: Tensor, attended: Tensor, keys: Tensor | None) -> Tensor:
        x = x + self.projection(attended, keys)
        return x + self.down(self.activation(self.gate_up(self.mlp_norm(x), keys)), keys)


class GPT(nn.Module):
    def __init__(self, config: GPTConfig, lora: LoRAConfig, dtypes: Dtypes) -> None:
        super().__init__()
        self.config, self.lora, self.dtypes = config, lora, dtypes
        # A tied model has no embedding of its own, so there is no tie for loading or sharding to break.
        self.embedding = None if config.tied_head else Embedding(config, dtypes.weights)
        self.angles = RotaryAngles(config.rope, config.head_size)
        unadapted = replace(lora, parts=frozenset())
        self.blocks = nn.ModuleList(
            Block(config, window, lora if index >= lora.first_layer else unadapted, dtypes)
            for index, window in enumerate(config.windows)
        )
        self.norm = RMSNorm(config.width, config.norm_eps, dtypes.weights)
        self.head = Head(config.width, {"head": config.vocab_size}, False, lora, replace(dtypes, matmul="exact"))

    def forward(self, batch: Batch, caches: Sequence[KVCache] | None = None) -> Tensor:
        """Of the picked tokens: their targets' log-probabilities (N,), or without targets their logits (N, V)."""
        x = F.embedding(batch.tokens, self.head.weight) if self.embedding is None else self.embedding(batch.tokens)
        x = x.to(self.dtypes.residual)
        cos, sin = self.angles(batch.positions, batch.lengths)
        for index, block in enumerate(self.blocks):
            if index == self.lora.first_layer and torch.is_grad_enabled():
                x.requires_grad_()  # So that this block shares the compiled code of those after it.
            x = block(x, cos, sin, batch, caches[index] if caches else None, index == len(self.blocks) - 1)
        return self.head(self.norm(x), batch.picked_dropout_keys(), batch.targets)

    def adapted_layers(self) -> dict[str, LoRALinear]:
        return {name: layer for name, layer in self.named_modules() if isinstance(layer, LoRALinear) and layer.adapted}
