"""The language-model head, from the residual stream to the vocabulary."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from litlora.model.lora import LoRALinear
from litlora.ops.activation import soft_cap
from litlora.ops.log_probs import (
    chunk_rows,
    head_product,
    log_probs,
    log_probs_reference,
    offsets,
    summed_log_probs,
    token_log_probs,
)

_REFERENCE_COPIES = 8  # How many copies of the logits plain autograd holds at once


class Head(LoRALinear):
    """With targets it returns their log-probabilities. That happens here, where a sharded weight is all-gathered.

    While its own weight trains, it returns only their sum.
    """

    centre = False  # Whether to take an offset off the logits before they are rounded to 16 bits

    def forward(
        self,
        x: Tensor,
        dropout_keys: Tensor | None = None,
        targets: Tensor | None = None,
        cap: float | None = None,
        ids: Tensor | None = None,  # (n,), of `TrainedTokens`. A head with these has no adapter
        rows: Tensor | None = None,  # (n, D), their trained rows of the head
        vocab_size: int = 0,  # Including those tokens
    ) -> Tensor:
        if ids is not None and rows is not None:
            token_logits = x.float() @ rows.T if self.centre else x @ rows.to(x.dtype).T
            if targets is not None:
                shifts = offsets(x, self.weight) if self.centre else None
                token_logits = token_logits if shifts is None else (token_logits - shifts).to(x.dtype)
                return token_log_probs(x, self.weight, targets, ids, token_logits, vocab_size, self.bias, cap, shifts)
            token_logits = token_logits if self.bias is None else token_logits + self.bias[ids]
            logits = self._logits(x, None)
            logits = F.pad(logits, (0, vocab_size - logits.shape[1])).index_copy(1, ids, token_logits)
            return soft_cap(logits, cap)
        if targets is None:
            return soft_cap(self._logits(x, dropout_keys), cap)
        if self.weight.requires_grad and torch.is_grad_enabled():
            return summed_log_probs(x, self.weight, targets, self.bias, cap, self.centre)
        if self.has_gain:
            return self._dora_log_probs(x, dropout_keys, targets, cap)
        adapter = self._xa_and_b(x, dropout_keys)
        return log_probs(x, self.weight.to(x.dtype), targets, *adapter, self.bias, cap, self.centre)

    def _logits(self, x: Tensor, dropout_keys: Tensor | None) -> Tensor:
        if not self.centre or self.has_gain:
            return super().forward(x, dropout_keys)
        centred = head_product(x, self.weight.to(x.dtype), *self._xa_and_b(x, dropout_keys), centre=True)
        logits = centred.float().add_(offsets(x, self.weight))
        return logits if self.bias is None else logits.add_(self.bias)

    def _dora_log_probs(self, x: Tensor, dropout_keys: Tensor | None, targets: Tensor, cap: float | None) -> Tensor:
        """The magnitudes' gradient needs the logits beside their gradient, which the fast op writes over them."""
        size = chunk_rows(len(self.weight), x.dtype, x.device) // _REFERENCE_COPIES
        shared = self._b(), self.bias, cap, self._gain()
        pieces = zip(x.split(size), targets.split(size), self._xa(x, dropout_keys).split(size), strict=True)
        checkpointed = functools.partial(checkpoint, log_probs_reference, use_reentrant=False, preserve_rng_state=False)
        return torch.cat([checkpointed(hidden, self.weight, ids, xa, *shared) for hidden, ids, xa in pieces])
