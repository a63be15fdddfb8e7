"""Softmax attention. Its cache holds each token's keys and values, and a shared prefix's keys are gathered."""

from typing import Any

import torch
from torch import Tensor, nn

from litlora.batch import Batch
from litlora.model.block import Block, Mixed
from litlora.model.cache import CacheLayout, KVCache
from litlora.model.config import AttentionConfig, Dtypes, GPTConfig, LoRAConfig, NormKind
from litlora.model.layers import Norm, small_linear
from litlora.model.lora import FusedLinear, LoRALinear, frozen
from litlora.model.rope import Rotation, query_growth
from litlora.model.streams import read_residual
from litlora.ops.attention import attention


class AttentionBlock(Block):
    def _add_mixer(self, config: GPTConfig, index: int, lora: LoRAConfig, dtypes: Dtypes) -> None:
        mixer = self.config.mixer
        assert isinstance(mixer, AttentionConfig)
        self.window, self.head_size, self._gate = mixer.window, mixer.head_size, mixer.gate
        self._mixer, self._own_keys = mixer, mixer.keys_from is None
        queries, keys = mixer.heads * mixer.head_size, mixer.kv_heads * mixer.head_size
        self._add_qkv(config.width, queries, keys, lora, dtypes)
        self._add_norms(config, queries, keys, dtypes)
        self.rotation = Rotation()
        if mixer.gate == "each_head":
            self.attention_gate = small_linear(config.width, {"attention_gate": mixer.heads}, lora, dtypes)
        elif mixer.gate == "each_channel":
            self.attention_gate = LoRALinear(config.width, {"attention_gate": queries}, False, lora, dtypes)
        self.sinks = frozen(mixer.heads, dtype=torch.float32) if mixer.sinks else None
        only_added = config.parallel and not config.norms_after
        self.projection = LoRALinear(
            queries, {"projection": config.width}, mixer.projection_bias, lora, dtypes, ends_block=only_added
        )

        source = index if self._own_keys else mixer.keys_from
        shared = dict.fromkeys((f"keys.{source}", f"values.{source}"), (mixer.kv_heads, mixer.head_size))
        if not self._own_keys:
            self.reads |= shared
        elif any(other.keys_from == index for other in config.attentions):
            self.writes |= shared
        self.cache_bytes_per_token = 2 * keys * dtypes.weights.itemsize if self._own_keys else 0

    def _add_qkv(self, width: int, queries: int, keys: int, lora: LoRAConfig, dtypes: Dtypes) -> None:
        mixer = self._mixer
        parts = {"query": 2 * queries if mixer.gate == "after_query" else queries}
        if self._own_keys:
            parts |= dict.fromkeys(("key",) if mixer.values_are_keys else ("key", "value"), keys)
        groups = mixer.kv_heads if mixer.qkv_layout == "interleaved" else 1
        qkv = (width, parts, mixer.qkv_bias, lora, dtypes)
        self.qkv = LoRALinear(*qkv) if mixer.qkv_layout == "apart" else FusedLinear(*qkv, "qkv", groups)
        self._groups, self._group_rows = groups, [rows // groups for rows in parts.values()]

    def _add_norms(self, config: GPTConfig, queries: int, keys: int, dtypes: Dtypes) -> None:
        def norm(size: int, wanted: object, kind: NormKind | None) -> nn.Module:
            return Norm(size, config, dtypes, kind=kind) if wanted else nn.Identity()

        qk_norm = self._mixer.qk_norm
        kind: NormKind | None = "weightless_rms" if qk_norm == "weightless" else None
        self._normed_sizes = (queries, keys) if qk_norm == "all_heads" else (self.head_size,) * 2
        self.query_norm = norm(self._normed_sizes[0], qk_norm, kind)
        self.key_norm = norm(self._normed_sizes[1], qk_norm and self._own_keys, kind)
        self.value_norm = norm(self.head_size, self._mixer.value_norm, "weightless_rms")

    def new_cache(self, layout: CacheLayout) -> KVCache | None:
        return KVCache(layout) if self._own_keys else None

    def with_cached(self, carry: dict[str, Tensor], cache: KVCache) -> dict[str, Tensor]:
        """For a pipeline's later stage: add the (T, G, E) keys and values that this block wrote to its cache there."""
        k, v = (carry[name] for name in self.writes)
        held = cache.append(k, k, v, None, None)[1:] if cache.decoding else cache.extend(k, v)
        return dict(zip(self.writes, held, strict=True))

    def without_cached(self, carry: dict[str, Tensor], cache: KVCache) -> dict[str, Tensor]:
        """The reverse: of all the keys and values that it wrote, those of the batch's own tokens."""
        batch = cache.batch
        if cache.decoding:
            slots = torch.arange(len(batch.tokens), device=batch.tokens.device)
            return {name: carry[name][slots, :, batch.positions] for name in self.writes}
        counts = [count for tokens, keys in batch.segments for count in (keys - tokens, tokens)]
        return {name: torch.cat(carry[name].split(counts)[1::2]) for name in self.writes}

    def _project(
        self, x: Tensor, cos: Tensor | None, sin: Tensor | None, dropout_keys: Tensor | None
    ) -> tuple[Tensor, ...]:
        gates, heads = self._gates_and_heads(x, dropout_keys)
        if cos is not None:
            heads[:2] = [self.rotation(part, cos, sin) for part in heads[:2]]
        # As a view, one of them would keep all that the matmul made alive until the backward pass.
        return tuple(part.contiguous() for part in gates + heads)

    def _before_decoding(self, x: Tensor, cos: Tensor | None, sin: Tensor | None, cache: KVCache) -> tuple[Tensor, ...]:
        gates, (q, k, v) = self._gates_and_heads(read_residual(self.attention_norm, x, None), None)
        return *gates, *cache.append(q, k, v, cos, sin)

    def _gates_and_heads(self, x: Tensor, dropout_keys: Tensor | None) -> tuple[list[Tensor], list[Tensor]]:
        """The gate, if there is one. Then q, with k and v if the block has its own. Each is (T, heads, ...)."""
        parts = self.qkv(x, dropout_keys).unflatten(1, (self._groups, -1)).split(self._group_rows, 2)
        (q, *kv), gates = (part.flatten(1) for part in parts), []
        if self._gate == "after_query":
            q, *gates = q.unflatten(1, (-1, 2 * self.head_size)).chunk(2, 2)
        elif self._gate is not None:
            gates = [self.attention_gate(x, dropout_keys).unflatten(1, (self._mixer.heads, -1))]
        heads = [self._normed(self.query_norm, q, self._normed_sizes[0])]
        if kv:
            heads.append(self._normed(self.key_norm, kv[0], self._normed_sizes[1]))
            heads.append(self._normed(self.value_norm, kv[-1], self.head_size))
        return gates, heads

    def _normed(self, norm: nn.Module, x: Tensor, size: int) -> Tensor:
        if not isinstance(norm, nn.Identity):  # Its views alone are 4% of a small model's time for a generated token.
            x = norm(x.flatten(1).unflatten(1, (-1, size)))
        return x.flatten(1).unflatten(1, (-1, self.head_size))

    def _mix(self, inputs: list[Tensor], batch: Batch, cache: KVCache | None) -> Mixed:
        (*gates, q, k, v), mixer, rope = inputs, self._mixer, self._mixer.rope
        if cache is not None and not cache.decoding:
            k, v = cache.extend(k, v)
        if rope is not None and rope.llama_4_scaling_beta and batch.longest > rope.original_max_position_embeddings:
            q = q * query_growth(rope, batch.positions).to(q)
        if q.is_meta:
            attended = _SavedByEveryKernel.apply(q, k, v)
        else:
            scale = mixer.head_size**-0.5 if mixer.score_scale is None else mixer.score_scale
            attended = attention(q, k, v, batch, mixer.window, scale, mixer.score_cap, self.sinks)
        return Mixed(attended.flatten(1), tuple(gates), (k, v) if self.writes else ())

    def _output(self, mixed: Tensor, dropout_keys: Tensor | None, *gates: Tensor) -> Tensor:
        for gate in gates:
            mixed = (mixed.unflatten(1, (-1, self.head_size)) * gate.sigmoid()).flatten(1)
        return self.projection(mixed, dropout_keys)


class _SavedByEveryKernel(torch.autograd.Function):
    """For planning. On the meta device, torch's own attention would hold every score."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        y = q.new_empty(q.shape)
        ctx.save_for_backward(q, k, v, y)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.new_empty(tensor.shape) for tensor in ctx.saved_tensors[:3])
