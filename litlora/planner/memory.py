"""An estimate of one rank's peak memory, from the model's shapes."""

from dataclasses import dataclass

import torch
from torch import nn

from litlora.model.gpt import GPT
from litlora.ops.attention import has_flash_attention
from litlora.ops.log_probs import chunk_rows
from litlora.options.run import WrapPolicy
from litlora.parallel.wrap import block_units

_ADAPTER_COPIES = 4  # The weights, their gradient and AdamW's two moments.
_GATHER_COPIES = 3  # The unit in use, the buffer that it came through and the one for the next.


@dataclass(frozen=True)
class MemoryEstimate:
    fixed: int  # Bytes whatever the batch
    per_token: int  # Bytes per token of a micro-batch

    def peak(self, tokens: int) -> int:
        return self.fixed + self.per_token * tokens

    def tokens_within(self, budget: float) -> int:
        return int((budget - self.fixed) // self.per_token)


def frozen_bytes(module: nn.Module) -> int:
    return sum(p.nbytes for p in module.parameters() if not p.requires_grad)


def estimate(
    model: GPT, device: torch.device, ranks: int, policy: WrapPolicy, recompute: bool, compiled: bool, longest: int
) -> MemoryEstimate:
    """`model` is unsharded, and may be on the meta device."""
    config, size = model.config, model.dtypes.weights.itemsize
    adapters = sum(p.nbytes for p in model.parameters() if p.requires_grad)
    fixed = _ADAPTER_COPIES * adapters // (ranks if policy == "block" else 1)
    fixed += chunk_rows(config.vocab_size, model.dtypes.weights, device) * config.vocab_size * size
    if policy == "none":
        fixed += frozen_bytes(model)
    else:
        unit = max(map(frozen_bytes, block_units(model, policy)))
        fixed += frozen_bytes(model) // ranks + 2 * frozen_bytes(model.head) + _GATHER_COPIES * unit

    attention = _attention_bytes_per_token(model, device, longest)
    block, stream = attention + _block_bytes_per_token(model, compiled), config.width * model.dtypes.residual.itemsize
    backward_blocks = config.layers - model.lora.first_layer
    kept = backward_blocks * (stream if recompute else block)
    at_work = 2 * (attention + _block_bytes_per_token(model, False))  # One block, whole and with its gradients.
    return MemoryEstimate(fixed, kept + at_work)


def _attention_bytes_per_token(model: GPT, device: torch.device, longest: int) -> int:
    config, dtype = model.config, model.dtypes.weights
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    if device.type == "mps":  # Its backward pass needs every score, and all of it is in float32.
        return 4 * (4 * queries + config.heads * longest)
    if device.type == "cuda" and not has_flash_attention(device, dtype, config.head_size):
        return 5 * queries * dtype.itemsize  # Keys and values are repeated per head, and the result is kept twice.
    return 2 * (queries + keys) * dtype.itemsize


def _block_bytes_per_token(model: GPT, compiled: bool) -> int:
    """What a block keeps for its backward pass, apart from attention."""
    config, dtypes = model.config, model.dtypes
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    normed_heads = queries + keys if config.qk_norm else 0
    values = normed_heads + 2 * config.mlp_width
    masked = 5 * config.width + queries + config.mlp_width if model.lora.dropout else 0  # A byte per adapter input.
    if not compiled:  # Compiled code makes the adapters' inputs and the activation again.
        values += config.mlp_width + (masked or 2 * config.width + config.mlp_width)
    norm_inputs = 2 * config.width * (dtypes.residual.itemsize if compiled else 4)
    return values * dtypes.weights.itemsize + norm_inputs + masked
