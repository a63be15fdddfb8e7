"""The optimizer's step and its learning rate schedule. The host never waits for the device here."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from litlora.model.gpt import GPT
from litlora.model.lora import CastAdapters
from litlora.options.run import FinetuneOptions
from litlora.parallel.fabric import Ranks
from litlora.parallel.shards import fill, full_tensor, local
from litlora.parallel.stage import Stage
from litlora.train.auto_rate import adamw_per_spectral
from litlora.train.spectral import Spectral

# The scale is on a loss summed over tokens, so it need not grow with the batch and a small one is safe from the start.
_FIRST_LOSS_SCALE, _SCALE_GROWTH_STEPS = 16.0, 200
_MOMENTS = ("exp_avg", "exp_avg_sq")
_WARMUP_FRACTION = 0.05


class AdapterOptimizer:
    """Steps this rank's adapters (or all weights), with gradient clipping and float16's loss scaling.

    Fused AdamW steps all that the spectral optimizer does not. Beside it, that is DoRA's magnitudes and new tokens.

    Micro-batches add to `figures` and to gradients that are views of one buffer. That buffer never moves, as CUDA
    graphs require, and ranks all-reduce it in one call.
    """

    def __init__(
        self, model: GPT, options: FinetuneOptions, ranks: Ranks, stage: Stage | None = None, metrics: int = 0
    ) -> None:
        """In a pipeline it has only its `stage`'s parameters and their state, which may be none at all."""
        self._ranks, self._max_norm, self.stage = ranks, options.train.max_norm, stage
        self._blocks = model.blocks if stage is None else model.blocks[stage.blocks.start : stage.blocks.stop]
        self._cast: CastAdapters | None = None
        self.trained = {name: p for name, p in model.named_parameters() if p.requires_grad and not p.is_meta}
        parameters = list(self.trained.values())
        self._shard_ranks = next((p.device_mesh.shape[-1] for p in parameters if isinstance(p, DTensor)), None)
        shards = [local(parameter) for parameter in parameters]
        sizes = [sum(shard.numel() for shard in shards), 1 + 2 * metrics]
        self._sums = torch.zeros(sum(sizes), device=ranks.device)
        self.gradients, self.figures = self._sums.split(sizes)  # The latter are as `Objective.summed` gives them.
        self._views = self.gradients.split([shard.numel() for shard in shards])
        for parameter, shard, view in zip(parameters, shards, self._views, strict=True):
            shard.grad = view.view_as(shard)
            parameter.grad = _sharded_like(parameter, shard.grad)
        layers = [layer for layer in model.adapted_layers().values() if not layer.lora_a.is_meta]
        is_spectral = options.optimizer_name == "spectral"
        self._spectral = Spectral(layers, options.optimizer, ranks.device) if is_spectral else None
        self._adamw_factor = adamw_per_spectral(model.config.width) if is_spectral else 1.0
        by_spectral = self._spectral.tensors if self._spectral else {}
        self._by_adamw = {p: shard for p, shard in zip(parameters, shards, strict=True) if p not in by_spectral}
        adamw = _adamw(list(self._by_adamw.values()), options, ranks.device)
        self._adamw: Any = ranks.fabric.setup_optimizers(adamw)
        self._scaling = model.dtypes.weights == torch.float16
        self.loss_scale = torch.full((), _FIRST_LOSS_SCALE if self._scaling else 1.0, device=ranks.device)
        self._good_steps = torch.zeros((), device=ranks.device)

    def keep_cast_adapters(self, keep: bool) -> None:
        """Cast the adapters once after each change, in place of once in each forward pass. They must be unsharded."""
        if self._cast is not None:
            self._cast.release()
        self._cast = CastAdapters(self._blocks) if keep else None

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        """Wraps a backward pass, to add its gradients to the buffer in one call where autograd would launch one each.

        This only saves time: gradients accumulate without it too.
        """
        if self._cast is None or not self.gradients.is_cuda or not self.trained:
            yield
            return
        sums = {parameter: parameter.grad for parameter in self.trained.values()}
        for parameter in sums:
            parameter.grad = None
        try:
            yield
            reached = [parameter for parameter in sums if parameter.grad is not None]
            torch._foreach_add_([sums[p] for p in reached], [p.grad for p in reached])  # type: ignore[misc]
        finally:
            for parameter, total in sums.items():
                parameter.grad = total

    def zero_grad(self) -> None:
        self._sums.zero_()

    def step(self, count: int, learning_rate: float) -> Tensor:
        """All-reduce, average, clip, step and zero the gradients. Returns their norm, then the `figures`.

        `count` is what the summed loss is divided by. If the norm is not finite, the step is skipped.
        """
        if self._shard_ranks:  # FSDP has averaged the gradients over all ranks, and each holds a part of the result.
            replicas = self._ranks.count // self._shard_ranks
            squares = self._squared_norm(self._views) / replicas
            sums = self._ranks.all_reduce_(torch.cat([squares[None], self.figures]))
            to_mean = self._ranks.count / (self.loss_scale * count)
        elif self.stage is not None:  # Each stage has a part of the gradients, and only the last has a loss.
            counted = self.stage.all_reduce_gradients_(
                self.gradients, dict(zip(self.trained, self._views, strict=True))
            )
            squares = self._squared_norm(counted) / self.stage.replicas
            sums = self._ranks.all_reduce_(torch.cat([squares[None], self.figures]))
            to_mean = 1 / (self.loss_scale * count)
        else:
            self._ranks.all_reduce_(self._sums)
            sums = torch.cat([self._squared_norm(self._views)[None], self.figures])
            to_mean = 1 / (self.loss_scale * count)
        norm = sums[0].sqrt() * to_mean
        clip = 1 if self._max_norm is None else (self._max_norm / (norm + 1e-6)).clamp(max=1)
        self.gradients.mul_(to_mean * clip)
        failed = ~norm.isfinite()
        if self._spectral or self.gradients.is_mps:  # There, fused AdamW may not read `found_inf`.
            self.gradients.masked_fill_(failed, 0)
        if self._spectral:
            self._spectral.step(learning_rate, failed)
        for group in self._adamw.param_groups:
            group["lr"] = learning_rate * self._adamw_factor
        self._adamw.optimizer.found_inf = failed.float()  # How GradScaler tells fused AdamW to skip.
        self._adamw.step()
        self._refresh_cast()
        if self._scaling:
            self._adjust_loss_scale(failed)
        outcome = torch.cat([norm[None], sums[1:]])
        self.zero_grad()
        return outcome

    def full_state(self, only_parameters: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Unsharded copies on the host, one at a time. Every rank must iterate over them, as they are all-gathered.

        The names are part of the checkpoint format: see tutorials/reference.md.
        """
        for name, tensor in (self.trained if only_parameters else self._state()).items():
            yield name, full_tensor(tensor).to("cpu", copy=True)

    def load_state(self, read: Callable[[str], Tensor]) -> None:
        """The inverse of `full_state`. Every rank calls `read` with the same names in the same order."""
        for name, tensor in self._state().items():
            fill(tensor, read(name))
        self._refresh_cast()

    def _refresh_cast(self) -> None:
        if self._cast is not None:
            self._cast.refresh()

    def _squared_norm(self, views: Sequence[Tensor]) -> Tensor:
        """Squaring would copy the whole buffer, and a single norm over it would lose digits on a CPU."""
        return torch.stack(torch._foreach_norm([*views] or [self.gradients.new_zeros(1)])).square().sum()

    def _state(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {"loss_scale": self.loss_scale, "good_steps": self._good_steps, **self.trained}
        for name, parameter in self.trained.items():
            if self._spectral and (own := self._spectral.tensors.get(parameter)):
                whole, sharded = {"step": self._spectral.steps, "squares": own.squares}, {"momentum": own.momentum}
            else:
                kept = self._adamw.state[self._by_adamw[parameter]]
                whole, sharded = {"step": kept["step"]}, {moment: kept[moment] for moment in _MOMENTS}
            state |= {f"{name}:{what}": tensor for what, tensor in whole.items()}
            state |= {f"{name}:{what}": _sharded_like(parameter, tensor) for what, tensor in sharded.items()}
        return state

    def _adjust_loss_scale(self, failed: Tensor) -> None:
        self._good_steps.add_(1).masked_fill_(failed, 0)
        grow = self._good_steps % _SCALE_GROWTH_STEPS == 0
        self.loss_scale.mul_(torch.where(failed, 0.5, torch.where(grow, 2.0, 1.0)))


def _adamw(shards: list[Tensor], options: FinetuneOptions, device: torch.device) -> torch.optim.AdamW:
    settings = options.optimizer
    decays = [settings.weight_decay if shard.dim() > 1 or options.method == "lora" else 0.0 for shard in shards]
    groups = [
        {"params": [shard for shard, own in zip(shards, decays, strict=True) if own == decay], "weight_decay": decay}
        for decay in dict.fromkeys(decays)
    ]
    adamw = torch.optim.AdamW(groups or [{"params": []}], betas=settings.betas, eps=settings.eps, fused=True)
    for shard in shards:  # AdamW would wait for the first step, but resuming fills these before it.
        moments = {name: torch.zeros_like(shard) for name in _MOMENTS}
        adamw.state[shard] = {"step": torch.zeros((), device=device), **moments}
    return adamw


def _sharded_like(parameter: Tensor, shard: Tensor) -> Tensor:
    if not isinstance(parameter, DTensor):
        return shard
    layout = (parameter.device_mesh, parameter.placements)
    return DTensor.from_local(shard, *layout, shape=parameter.shape, stride=parameter.stride())


def learning_rate(step: int, steps: int, options: FinetuneOptions) -> float:
    """Linear warm-up, then `train.lr_schedule`. `step` counts from 1, and no step is wasted at a rate of 0."""
    peak, train = options.optimizer.lr, options.train
    assert peak != "auto", "with_chosen_optimizer gives it a value before the run starts"
    warmup = train.lr_warmup_steps
    if warmup is None:
        fraction = _WARMUP_FRACTION if train.lr_warmup_fraction is None else train.lr_warmup_fraction
        warmup = math.ceil(fraction * steps)
    if step <= warmup:
        return peak * step / warmup
    done, span = step - 1 - warmup, steps - warmup
    left = {"cosine": (1 + math.cos(math.pi * done / span)) / 2, "linear": 1 - done / span, "constant": 1}
    return train.min_lr + (peak - train.min_lr) * left[train.lr_schedule]
