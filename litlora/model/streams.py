"""Several residual streams side by side, which learned gates read from and add to (hyper-connections)."""

import torch.nn.functional as F
from torch import Tensor, nn

from litlora.model.config import Dtypes, GPTConfig, LoRAConfig
from litlora.model.layers import Norm, small_linear


class NormOfEach(Norm):
    """Norms each stream by itself."""

    def __init__(self, config: GPTConfig, dtypes: Dtypes) -> None:
        super().__init__(config.residual_width, config, dtypes, kind="offset_rms")
        self._width = config.width

    def forward(self, x: Tensor) -> Tensor:
        normed = F.rms_norm(x.float().unflatten(1, (-1, self._width)), (self._width,), None, self.eps)
        return (normed.flatten(1) * (1 + self.weight.float())).to(self.dtype)


class Streams(nn.Module):
    """Takes the place of the norm before a branch, or before the head. The parts' names begin with that branch's."""

    def __init__(self, branch: str, config: GPTConfig, lora: LoRAConfig, dtypes: Dtypes, adds: bool = True) -> None:
        super().__init__()
        self._count, width, rank = config.streams, config.residual_width, config.stream_rank
        self.norm = NormOfEach(config, dtypes)
        self.down = small_linear(width, {f"{branch}_streams_down": rank}, lora, dtypes)
        self.up = small_linear(rank, {f"{branch}_streams_up": width}, lora, dtypes)
        if adds:
            self.shares = small_linear(width, {f"{branch}_streams_shares": self._count}, lora, dtypes)

    @property
    def weight(self) -> Tensor:
        return self.norm.weight

    def forward(self, x: Tensor, dropout_keys: Tensor | None) -> Tensor:  # (T, streams * D) -> (T, D)
        normed = self.norm(x)
        gates = self.up(F.silu(self.down(normed, dropout_keys) / self._count), dropout_keys).sigmoid()
        return (gates * normed).unflatten(1, (self._count, -1)).mean(1)

    def add(self, x: Tensor, branch: Tensor, dropout_keys: Tensor | None) -> Tensor:
        """(T, streams * D), (T, D) -> (T, streams * D)"""
        shares = 2 * (self.shares(self.norm(x), dropout_keys) / self._count).sigmoid()
        return x + (shares[:, :, None] * branch[:, None]).flatten(1)


def read_residual(norm: nn.Module, x: Tensor, dropout_keys: Tensor | None) -> Tensor:
    """Through a norm, or through what takes its place."""
    return norm(x, dropout_keys) if isinstance(norm, Streams) else norm(x)
