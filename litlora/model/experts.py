"""A mixture of experts: routing, and the experts' linear layers."""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from litlora.errors import OptionError
from litlora.model.config import Dtypes, ExpertsConfig, LoRAConfig
from litlora.model.lora import LoRALinear
from litlora.ops.dropout import keyed_dropout
from litlora.ops.grouped_matmul import grouped_matmul, groups_dequantised_at_once, sort_by_expert

BIAS_COLUMNS = 8  # One is used. Torch's grouped matmul needs rows that are multiples of 16 bytes.


class Route(NamedTuple):
    """M rows, one for each token and each of its experts, sorted by expert."""

    tokens: Tensor  # (M,)
    places: Tensor  # (T, k), the rows of each token
    bounds: Tensor  # (experts + 1,), of each expert's rows
    weights: Tensor  # (M, 1), each row's routing weight


class Routing(nn.Module):
    """No expert has a capacity and nothing balances their load, so a token's route depends on that token alone."""

    def __init__(self, config: ExpertsConfig) -> None:
        super().__init__()
        self.config = config

    def forward(self, logits: Tensor, expert_scales: Tensor | None = None) -> Route:  # (T, experts), (experts,)
        weights, chosen = logits.float().softmax(-1).topk(self.config.per_token)
        if self.config.renormalise:
            weights = weights / weights.sum(-1, keepdim=True)
        if expert_scales is not None:
            weights = weights * expert_scales.float()[chosen]
        tokens, places, bounds = sort_by_expert(chosen, self.config.count)
        by_row = weights.new_zeros(tokens.shape).scatter(0, places.flatten(), weights.flatten())
        return Route(tokens, places, bounds, by_row[:, None].to(logits.dtype))


class ExpertLinear(LoRALinear):
    """The same projections of every expert, stacked expert by expert. Expert 3's `up` is the part `expert_up.3`.

    Each part has its own A and B. Where gate and up are one projection they share an A, as in PEFT's stacked form.
    """

    reads_cast = False

    def __init__(
        self,
        inputs: int,
        projections: dict[str, int],  # Of one expert, all with as many rows
        config: ExpertsConfig,
        lora: LoRAConfig,
        dtypes: Dtypes,
        ends_block: bool = False,
        bias: bool = False,
    ) -> None:
        if dtypes.matmul != "exact":
            raise OptionError(f"matmul {dtypes.matmul} has no kernel for a mixture of experts. Use --matmul exact.")
        parts = {f"expert_{name}.{e}": rows for e in range(config.count) for name, rows in projections.items()}
        lora = replace(lora, parts=frozenset(parts if lora.parts & {*projections, *parts} else ()))
        super().__init__(inputs, parts, bias, lora, dtypes, ends_block)
        if self.magnitude is not None:
            raise OptionError("PEFT has no DoRA for experts. Set --lora_dora false, or --lora_mlp false.")
        self.config, self._projections = config, len(projections)
        if self.adapted:  # The experts share dropout's keys rather than each holding its own.
            self.channel_keys = torch.empty_like(self.channel_keys[: self._projections])

    @property
    def active_outputs(self) -> int:
        return super().active_outputs // self.config.count * self.config.per_token

    def workspace_bytes(self, device_type: str) -> int:
        if self.quant_format is None:
            return 0
        each = sum(self.parts.values()) // self.config.count * self.inputs * self.dtype.itemsize
        return each * groups_dequantised_at_once(self.config.count, each, device_type)

    def initial_values(self, seed: int, name: str) -> dict[str, Tensor]:
        values = super().initial_values(seed, name)
        return values | {"channel_keys": values["channel_keys"][: self._projections]}

    def forward(  # type: ignore[override]
        self,
        x: Tensor,  # (M, in)
        dropout_keys: Tensor | None,
        bounds: Tensor,
        shares: Tensor | None = None,  # (M, 1), the routing weights if `x` is multiplied by them, as the bias must be
    ) -> Tensor:  # (M, out)
        y = grouped_matmul(x, self.weight, bounds, self.arithmetic, self.ends_block, self.tables)
        xa, b = (self._expert_xa(x, dropout_keys, bounds), self._b()) if self.has_adapter else (None, None)
        if self.bias is not None:  # As a further column of B, it needs no row of its own for each token.
            xa = _with_column(xa, x.new_ones(len(x), 1) if shares is None else shares)
            b = _with_column(b, self.bias.to(self.dtype)[:, None])
        return y if xa is None or b is None else y + grouped_matmul(xa, b, bounds, ends_block=self.ends_block)

    def _expert_xa(self, x: Tensor, dropout_keys: Tensor | None, bounds: Tensor) -> Tensor:  # (M, in) -> (M, R)
        a = self._a()
        if dropout_keys is None:
            return grouped_matmul(x, a, bounds)
        a_parts = a.unflatten(0, (-1, self._projections, self.rank)).unbind(1)
        xas = [
            grouped_matmul(keyed_dropout(x, dropout_keys, channel_keys, self.dropout), part.flatten(0, 1), bounds)
            for part, channel_keys in zip(a_parts, self.channel_keys.unbind(), strict=True)
        ]
        return torch.cat(xas, 1) / (1 - self.dropout)

    def _scaled_b(self) -> Tensor:  # (experts * out, R): each expert's B, scaled, at its own projection's columns
        b = (self.lora_b * self.scale).to(self.dtype)
        if self._projections == 1:
            return b
        b = b.view(self.config.count, self._projections, -1, 1, self.rank)
        own_columns = torch.eye(self._projections, dtype=b.dtype, device=b.device)[:, None, :, None]
        return (b * own_columns).flatten(3).flatten(0, 2)


def _with_column(matrix: Tensor | None, column: Tensor) -> Tensor:
    columns = F.pad(column, (0, BIAS_COLUMNS - 1))
    return columns if matrix is None else torch.cat([matrix, columns], 1)
