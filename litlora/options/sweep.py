"""A sweep's grid: which options it may vary, and the settings of each trial."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from litlora.errors import OptionError
from litlora.options.parser import flatten
from litlora.options.run import FinetuneOptions

_MAX_TRIALS = 256
# None of these changes the tokens, the held-out rows or the frozen weights, which all trials share.
_OF_THE_ADAPTER = ("lora_r", "lora_alpha", "lora_rslora")
_OF_TRAINING = ("global_batch_size", "lr_schedule", "lr_warmup_steps", "lr_warmup_fraction", "min_lr", "max_norm")
_VARIED = (*_OF_THE_ADAPTER, "lora_dropout", "objective.beta", *(f"train.{name}" for name in _OF_TRAINING))


@dataclass(frozen=True)
class SweepOptions(FinetuneOptions):
    """The grid is a part of what identifies a sweep, so that no other sweep or run resumes it."""

    grid: dict[str, list[Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in (("eval.patience", self.eval.patience), ("train.max_time", self.train.max_time)):
            if value is not None:
                raise OptionError(f"A sweep compares its trials after the same share of their steps. Remove {name}.")
        if self.initial_adapter and (fixed := [name for name in self.grid if name in _OF_THE_ADAPTER]):
            raise OptionError(f"The initial_adapter sets {fixed[0]}. Take it out of the grid.")

    def of_trial(self, parsed: FinetuneOptions) -> FinetuneOptions:
        """An ordinary run's options: these, with whatever a grid can vary taken from `parsed`."""
        varied = {name: getattr(parsed, name) for name in self.grid if "." not in name}
        shared = {name: value for name, value in vars(self).items() if name != "grid"}
        if "objective.beta" in self.grid:
            varied["objective"] = self.objective.changed(beta=parsed.objective.beta)
        return replace(FinetuneOptions(**shared), **varied, train=parsed.train, optimizer=parsed.optimizer)


def checked_grid(grid: object, named: Mapping[str, Any]) -> dict[str, list[Any]]:
    """By dotted name, with the values as they were typed. `named` has the options that the command gives beside it."""
    example = "as in --grid '{optimizer.lr: [1e-3, 3e-3], lora_r: [8, 32]}'"
    if not isinstance(grid, Mapping | None):
        raise OptionError(f"The grid must map options to lists of values, {example}.")
    flat = flatten(FinetuneOptions, grid or {})
    for name, values in flat.items():
        if name not in _VARIED and not name.startswith("optimizer."):
            raise OptionError(f"A sweep can't vary {name}, only optimizer.*, {', '.join(_VARIED)}.")
        if not isinstance(values, list) or not values:
            raise OptionError(f"The grid needs a list of values for {name}, {example}.")
        if name in named:
            raise OptionError(f"{name} is given both by itself and in the grid. Keep one.")
    if (count := math.prod(map(len, flat.values()))) > _MAX_TRIALS:
        raise OptionError(f"The grid has {count:,} combinations, and a sweep takes up to {_MAX_TRIALS}. Try fewer.")
    return flat


def combinations(grid: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
