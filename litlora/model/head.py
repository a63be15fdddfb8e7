"""The last layer, from the stream to the vocabulary."""

from torch import Tensor

from litlora.model.lora import LoRALinear
from litlora.ops.log_probs import log_probs
from litlora.ops.soft_cap import soft_cap


class Head(LoRALinear):
    """With targets it returns their log-probabilities. That happens here, where a sharded weight is gathered."""

    def forward(
        self, x: Tensor, dropout_keys: Tensor | None = None, targets: Tensor | None = None, cap: float | None = None
    ) -> Tensor:
        if targets is None:
            return soft_cap(super().forward(x, dropout_keys), cap)
        return log_probs(x, self.weight, targets, *self._tail(x, dropout_keys), self.bias, cap)
