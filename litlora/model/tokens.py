"""Tokens whose rows of the embedding and the head are trained."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from litlora.model.config import GPTConfig


class TrainedTokens(nn.Module):
    """These rows stand in for the frozen ones. Ids past the vocabulary have none, so no frozen weight has to grow."""

    ids: Tensor  # (n,), rising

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
