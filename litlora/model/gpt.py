"""The decoder."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from litlora.batch import Batch
from litlora.errors import OptionError
from litlora.model.block import Block
from litlora.model.cache import Cache, CacheLayout, KVCache, StateCache
from litlora.model.config import AttentionConfig, Dtypes, GPTConfig, LoRAConfig
from litlora.model.head import Head
from litlora.model.layer_inputs import LayerInputs
from litlora.model.layers import Embedding, Norm, look_up, rounded
from litlora.model.lora import LoRALinear
from litlora.model.mixers import new_block
from litlora.model.mixers.attention import AttentionBlock
from litlora.model.mixers.ngrams import NGramInputs
from litlora.model.rope import RotaryAngles
from litlora.model.streams import Streams, read_residual

# What passes from block to block, each (T, ...): the "residual" stream, and whatever else later blocks read.
Carry = dict[str, Tensor]


class GPT(nn.Module):
    def __init__(self, config: GPTConfig, lora: LoRAConfig, dtypes: Dtypes) -> None:
        super().__init__()
        _require_fit(config, lora, dtypes)
        self.config, self.lora, self.dtypes = config, lora, dtypes
        # A tied model has no embedding of its own, so there is no tie for loading or sharding to break.
        self.embedding = None if config.tied_head else Embedding(config.vocab_size, config.width, dtypes.weights)
        self._embedding_scale = rounded(config.embedding_scale, dtypes.residual)
        self.positions = Embedding(config.context, config.width, dtypes.weights) if config.learned_positions else None
        self.layer_inputs: LayerInputs | NGramInputs | None = None
        if ngrams := next((block.ngrams for block in config.blocks if block.ngrams), None):
            self.layer_inputs = NGramInputs(config, ngrams, dtypes)
        elif config.layer_input_width:
            self.layer_inputs = LayerInputs(config, lora, dtypes)
        tables = dict.fromkeys((mixer.rope, mixer.head_size) for mixer in config.attentions)
        self.angles = nn.ModuleList(RotaryAngles(rope, size) for rope, size in tables if rope is not None)
        blocks = [new_block(config, index, lora.of_block(index), dtypes) for index in range(config.layers)]
        self.blocks = nn.ModuleList(blocks)
        self._last_reader = {name: index for index, block in enumerate(blocks) for name in block.reads}
        self._writers = {
            i: block for i, block in enumerate(blocks) if isinstance(block, AttentionBlock) and block.writes
        }
        self.norm: Norm | Streams
        if config.streams > 1:
            self.norm = Streams("head", config, lora, dtypes, adds=False)
        else:
            self.norm = Norm(config.width, config, dtypes, kind=config.final_norm)
        exact = replace(dtypes, matmul="exact")
        self.head = Head(config.width, {"head": config.vocab_size}, config.head_bias, lora, exact)
        # Models with LayerNorm learn to give all of a token's logits a large offset in common.
        self.head.centre = config.norm == "layer" and config.logit_cap is None and dtypes.weights != torch.float32
        self.tokens = TrainedTokens(lora.tokens, config) if lora.tokens else None
        self.vocab_size = lora.vocab_size(config)
        if lora.every_weight:
            self.float().requires_grad_()
            for block in blocks:
                if block.layer_scale is not None:  # A buffer in Transformers
                    block.layer_scale.requires_grad_(False)

    def forward(self, batch: Batch, caches: Sequence[Cache | None] | None = None) -> Tensor:
        """Of the picked tokens: their targets' log-probabilities (N,), or without targets their logits (N, V).

        While the head's weight trains, the log-probabilities come summed: see `Head`.
        """
        return self.finish(self.run_blocks(self.embed(batch, caches), batch, range(len(self.blocks)), caches), batch)

    def embed(self, batch: Batch, caches: Sequence[Cache | None] | None = None) -> Carry:
        x, streams = self._embed(batch), self.config.streams
        carry = {"residual": x if streams == 1 else x.repeat(1, streams)}
        return (
            carry if self.layer_inputs is None else carry | self.layer_inputs(batch, x, caches[-1] if caches else None)
        )

    def run_blocks(
        self, carry: Carry, batch: Batch, indices: Iterable[int], caches: Sequence[Cache | None] | None = None
    ) -> Carry:
        """Reads no weight outside these blocks. After the model's last block, only the picked tokens are left."""
        angles: dict[object, tuple[Tensor, Tensor]] = {t: t(batch.positions, batch.lengths) for t in self.angles}
        carry = dict(carry)
        for writer, cache in self._writers_of(carry, caches):  # These ran on another rank.
            carry |= writer.with_cached(carry, cache)
        for index in indices:
            block, x = self.block(index), carry.pop("residual")
            if index == self.lora.backward_from and torch.is_grad_enabled():
                x.requires_grad_()  # So that this block shares the compiled code of those after it.
            cos, sin = angles.get(self.angles_of(index), (None, None))
            carried = [carry.pop(name) if self._last_reader[name] == index else carry[name] for name in block.reads]
            y = block(x, cos, sin, batch, caches[index] if caches else None, index == len(self.blocks) - 1, *carried)
            carry |= zip(("residual", *block.writes), y if block.writes else (y,), strict=True)
        for writer, cache in self._writers_of(carry, caches):
            carry |= writer.without_cached(carry, cache)
        return {"residual": carry.pop("residual"), **carry}

    def _writers_of(self, carry: Carry, caches: Sequence[Any] | None) -> list[tuple[AttentionBlock, KVCache]]:
        """The blocks whose keys are in the carry, with their caches. Between blocks, the cached keys travel too."""
        return [
            (block, caches[i]) for i, block in self._writers.items() if caches and block.writes.keys() <= carry.keys()
        ]

    def finish(self, carry: Carry, batch: Batch) -> Tensor:
        dropout_keys = batch.picked_dropout_keys()
        x = read_residual(self.norm, carry["residual"], dropout_keys)
        if self.config.logit_scale != 1:  # The head is linear, and its input far smaller than its result.
            x = x * self.config.logit_scale
        trained = () if self.tokens is None else (self.tokens.ids, self.tokens.head_rows, self.vocab_size)
        return self.head(x, dropout_keys, batch.targets, self.config.logit_cap, *trained)

    def _embed(self, batch: Batch) -> Tensor:
        tokens, padding = batch.tokens, self.config.padding_token
        if self.tokens is not None:
            tokens = tokens.clamp(max=self.config.vocab_size - 1)
        x = look_up(tokens, self.head.weight, padding) if self.embedding is None else self.embedding(tokens, padding)
        x = x.to(self.dtypes.residual)
        if self.tokens is not None:
            x = self.tokens(batch.tokens, x)
        if self.config.embedding_norm:
            x = F.rms_norm(x, x.shape[1:], None, self.config.norm_eps)
        if self._embedding_scale != 1:
            x = x * self._embedding_scale
        return x if self.positions is None else x + self.positions(batch.positions).to(x.dtype)

    def embed_parameters(self) -> list[nn.Parameter]:
        """What `embed` reads."""
        modules = [module for module in (self.embedding, self.positions, self.layer_inputs) if module is not None]
        tied = [self.head.weight] if self.embedding is None else []
        rows = [] if self.tokens is None else [self.tokens.inputs]
        return [*tied, *(parameter for module in modules for parameter in module.parameters()), *rows]

    def finish_parameters(self) -> list[nn.Parameter]:
        """What `finish` reads."""
        rows = [] if self.tokens is None else [self.tokens.head_rows]
        return [*self.norm.parameters(), *self.head.parameters(), *rows]

    def carry_shapes(self, index: int) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """One token's shape, and the dtype, of each tensor of the carry that enters this block."""
        later = [self.block(i) for i in range(index, len(self.blocks))]
        unwritten = {name for block in later for name in block.writes}
        shapes = {name: shape for block in later for name, shape in block.reads.items() if name not in unwritten}
        residual = {"residual": ((self.config.residual_width,), self.dtypes.residual)}
        return {**residual, **{name: (shape, self.dtypes.weights) for name, shape in shapes.items()}}

    def block(self, index: int) -> Block:
        return cast(Block, self.blocks[index])

    def angles_of(self, index: int) -> RotaryAngles | None:
        mixer = self.config.blocks[index].mixer
        wanted = (mixer.rope, mixer.head_size) if isinstance(mixer, AttentionConfig) else None
        return next((cast(RotaryAngles, t) for t in self.angles if (t.rope, t.head_size) == wanted), None)

    def new_caches(self, layout: CacheLayout) -> list[Cache | None]:
        """One for each block, then one for the layer inputs if there are any."""
        caches = [self.block(index).new_cache(layout) for index in range(len(self.blocks))]
        return caches if self.layer_inputs is None else [*caches, self.layer_inputs.new_cache(layout)]

    def cache_bytes(self, blocks: Iterable[int]) -> tuple[int, int]:
        """Of these blocks: one token's keys and values, and one sequence's recurrent states."""
        caches, blocks = self.new_caches(CacheLayout()), list(blocks)
        state = sum(cache.slot_bytes for index in blocks if isinstance(cache := caches[index], StateCache))
        return sum(self.block(index).cache_bytes_per_token for index in blocks), state

    def adapted_layers(self) -> dict[str, LoRALinear]:
        return {name: layer for name, layer in self.named_modules() if isinstance(layer, LoRALinear) and layer.adapted}


def _require_fit(config: GPTConfig, lora: LoRAConfig, dtypes: Dtypes) -> None:
    if config.overflows_float16 and dtypes.residual == torch.float16:
        raise OptionError(
            "This model's residual stream overflows float16, so precision 16-true would ruin it. "
            "Use bf16-true, or 16-mixed on a card that lacks bfloat16."
        )
    if lora.tokens and config.embedding_norm:
        raise OptionError("PEFT would apply trained tokens without this model's embedding norm. Drop new_tokens.")
    if config.layer_input_width and max(lora.tokens, default=0) >= config.layer_input_rows:
        raise OptionError(
            f"new_tokens outgrow the {config.layer_input_rows:,} rows of this model's per-layer embeddings, which a "
            "PEFT adapter can't lengthen. Name tokens that its vocabulary has, such as the unused ones."
        )


class TrainedTokens(nn.Module):
    """Trained rows of the embedding and the head for some tokens, which take the place of the frozen rows.

    Ids past the vocabulary have only these, so no frozen weight has to grow.
    """

    ids: Tensor  # (n,), sorted

    def __init__(self, ids: tuple[int, ...], config: GPTConfig) -> None:
        super().__init__()
        self.register_buffer("ids", torch.tensor(ids, device="cpu"), persistent=False)
        self.inputs = nn.Parameter(torch.empty(len(ids), config.width, dtype=torch.float32))
        self.outputs = None if config.tied_head else nn.Parameter(torch.empty_like(self.inputs))

    @property
    def head_rows(self) -> nn.Parameter:
        return self.inputs if self.outputs is None else self.outputs

    def forward(self, tokens: Tensor, embedded: Tensor) -> Tensor:  # (T,), (T, D) -> (T, D)
        places = torch.searchsorted(self.ids, tokens).clamp(max=len(self.ids) - 1)
        trained = (self.ids[places] == tokens)[:, None].to(embedded.device)
        return torch.where(trained, F.embedding(places, self.inputs).to(embedded), embedded)
