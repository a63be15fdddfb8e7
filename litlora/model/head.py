"""The last layer, from the stream to the vocabulary."""

import torch
from torch import Tensor

from litlora.model.lora import LoRALinear
from litlora.ops.log_probs import log_probs
from litlora.ops.soft_cap import soft_cap
from litlora.ops.summed_log_probs import summed_log_probs


class Head(LoRALinear):
    """With targets it returns their log-probabilities. That happens here, where a sharded weight is gathered.

    While its own weight trains, it returns only their sum.
    """

    def forward(
        self, x: Tensor, dropout_keys: Tensor | None = None, targets: Tensor | None = None, cap: float | None = None
    ) -> Tensor:
        if targets is None:
            return soft_cap(super().forward(x, dropout_keys), cap)
        if self.weight.requires_grad and torch.is_grad_enabled():
            return summed_log_probs(x, self.weight, targets, self.bias, cap)
        return log_probs(x, self.weight.to(x.dtype), targets, *self._tail(x, dropout_keys), self.bias, cap)
