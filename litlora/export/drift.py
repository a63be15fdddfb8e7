"""How far a merged model's predictions are from those of the adapter that it was made from."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

# Rounding a model's weights to bfloat16 alone moves it by up to about the first of these.
_ALWAYS_ALLOWED, _NEVER_ALLOWED = 0.002, 0.02
_SHARE_OF_EFFECT = 0.25


@dataclass(frozen=True)
class Drift:
    divergence: float  # KL divergence of the merged model from the adapter, in nats per token
    effect: float  # The same of the base model: what the merge would lose if it changed nothing
    agreement: float  # The share of positions at which both find the same token likeliest
    tokens: int

    @classmethod
    def between(cls, tuned: Sequence[Tensor], merged: Sequence[Tensor], base: Sequence[Tensor]) -> "Drift":
        """Of each example's logits (N, V)."""
        ours, theirs, before = (torch.cat(list(logits)) for logits in (tuned, merged, base))
        agreement = (ours.argmax(1) == theirs.argmax(1)).float().mean().item()
        return cls(_divergence(ours, theirs), _divergence(ours, before), agreement, len(ours))

    @property
    def usual_limit(self) -> float:
        return min(max(_ALWAYS_ALLOWED, _SHARE_OF_EFFECT * self.effect), _NEVER_ALLOWED)

    def __str__(self) -> str:
        return (
            f"drift {self.divergence:.1e} nats per token, against the adapter's own effect of {self.effect:.1e}, and "
            f"the same likeliest token at {self.agreement:.1%} of {self.tokens} positions"
        )


def _divergence(target: Tensor, other: Tensor) -> float:
    shared = min(target.shape[1], other.shape[1])  # A base model lacks new tokens.
    target, other = (logits[:, :shared].log_softmax(1) for logits in (target, other))
    return abs(F.kl_div(other, target, reduction="batchmean", log_target=True).item())
