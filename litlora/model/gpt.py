"""The decoder."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from litlora.batch import Batch
from litlora.model.block import Block
from litlora.model.cache import KVCache
from litlora.model.config import Dtypes, GPTConfig, LoRAConfig
from litlora.model.head import Head
from litlora.model.layers import Embedding, Norm, look_up
from litlora.model.lora import LoRALinear
from litlora.model.rope import RotaryAngles

# What passes from block to block, each (T, ...): the "residual" stream, and whatever else later blocks read.
Carry = dict[str, Tensor]


class GPT(nn.Module):
    def __init__(self, config: GPTConfig, lora: LoRAConfig, dtypes: Dtypes) -> None:
        super().__init__()
        self.config, self.lora, self.dtypes = config, lora, dtypes
        # A tied model has no embedding of its own, so there is no tie for loading or sharding to break.
        self.embedding = None if config.tied_head else Embedding(config.vocab_size, config.width, dtypes.weights)
        # Rounded, as it is in Transformers: bfloat16 makes 55.5 of 55.43.
        self._embedding_scale = torch.tensor(config.embedding_scale, dtype=dtypes.residual, device="cpu").item()
        self.positions = Embedding(config.context, config.width, dtypes.weights) if config.learned_positions else None
        self.angles = nn.ModuleList(
            RotaryAngles(rope, config.head_size) for rope in dict.fromkeys(config.ropes) if rope is not None
        )
        self.blocks = nn.ModuleList(Block(config, i, lora.of_block(i), dtypes) for i in range(config.layers))
        self.norm = Norm(config.width, config, dtypes)
        exact = replace(dtypes, matmul="exact")
        self.head = Head(config.width, {"head": config.vocab_size}, config.head_bias, lora, exact)
        # Models with LayerNorm learn to give all of a token's logits a large offset in common.
        self.head.centre = config.norm == "layer" and config.logit_cap is None and dtypes.weights != torch.float32
        self.tokens = TrainedTokens(lora.tokens, config) if lora.tokens else None
        self.vocab_size = lora.vocab_size(config)
        if lora.every_weight:
            self.float().requires_grad_()

    def forward(self, batch: Batch, caches: Sequence[KVCache] | None = None) -> Tensor:
        """Of the picked tokens: their targets' log-probabilities (N,), or without targets their logits (N, V).

        While the head's weight trains, the log-probabilities come summed: see `Head`.
        """
        return self.finish(self.run_blocks(self.embed(batch), batch, range(len(self.blocks)), caches), batch)

    def embed(self, batch: Batch) -> Carry:
        return {"residual": self._embed(batch)}

    def run_blocks(
        self, carry: Carry, batch: Batch, indices: Iterable[int], caches: Sequence[KVCache] | None = None
    ) -> Carry:
        """Reads no weight outside these blocks. After the model's last block, only the picked tokens are left."""
        x = carry["residual"]
        angles: dict[object, tuple[Tensor, Tensor]] = {t.rope: t(batch.positions, batch.lengths) for t in self.angles}
        for index in indices:
            if index == self.lora.backward_from and torch.is_grad_enabled():
                x.requires_grad_()  # So that this block shares the compiled code of those after it.
            cos, sin = angles.get(self.config.ropes[index], (None, None))
            x = self.blocks[index](x, cos, sin, batch, caches[index] if caches else None, index == len(self.blocks) - 1)
        return {"residual": x}

    def finish(self, carry: Carry, batch: Batch) -> Tensor:
        x = self.norm(carry["residual"])
        trained = () if self.tokens is None else (self.tokens.ids, self.tokens.head_rows, self.vocab_size)
        return self.head(x, batch.picked_dropout_keys(), batch.targets, self.config.logit_cap, *trained)

    def _embed(self, batch: Batch) -> Tensor:
        tokens, padding = batch.tokens, self.config.padding_token
        if self.tokens is not None:
            tokens = tokens.clamp(max=self.config.vocab_size - 1)
        x = look_up(tokens, self.head.weight, padding) if self.embedding is None else self.embedding(tokens, padding)
        x = x.to(self.dtypes.residual)
        if self.tokens is not None:
            x = self.tokens(batch.tokens, x)
        if self._embedding_scale != 1:
            x = x * self._embedding_scale
        return x if self.positions is None else x + self.positions(batch.positions).to(x.dtype)

    def adapted_layers(self) -> dict[str, LoRALinear]:
        return {name: layer for name, layer in self.named_modules() if isinstance(layer, LoRALinear) and layer.adapted}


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
    def head_rows(self) -> Tensor:
        return self.inputs if self.outputs is None else self.outputs

    def forward(self, tokens: Tensor, embedded: Tensor) -> Tensor:  # (T,), (T, D) -> (T, D)
        places = torch.searchsorted(self.ids, tokens).clamp(max=len(self.ids) - 1)
        trained = (self.ids[places] == tokens)[:, None].to(embedded.device)
        return torch.where(trained, F.embedding(places, self.inputs).to(embedded), embedded)
