"""The loss, for training under every wrap policy and for validation."""

from torch import Tensor


def summed_loss(log_probs: Tensor) -> Tensor:
    """Cross-entropy, from each target's log-probability, or only their sum while the head's weight trains.

    It is a sum over tokens, and the caller divides by their count. So the result is the same however a step was split.
    A CUDA graph may record this function, so it must not read a tensor on the host.
    """
    return -log_probs.sum()
