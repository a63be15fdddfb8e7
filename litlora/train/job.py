"""Everything that was settled before the ranks started."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from litlora.checkpoint.folder import WeightedCheckpoint
from litlora.checkpoint.tokenizer import Tokenizer
from litlora.data.examples import Examples
from litlora.model.config import LoRAConfig
from litlora.options.run import FinetuneOptions
from litlora.parallel.devices import Devices


@dataclass(frozen=True)
class Job:
    options: FinetuneOptions
    checkpoint: WeightedCheckpoint
    tokenizer: Tokenizer
    devices: Devices
    out_dir: Path
    examples_dir: Path  # Holds `train` and perhaps `val`, which the ranks map instead of each getting a copy

    @cached_property
    def train(self) -> Examples:
        return Examples.open(self.examples_dir / "train")

    @cached_property
    def val(self) -> Examples | None:
        return Examples.open(self.examples_dir / "val") if (self.examples_dir / "val").exists() else None

    @property
    def lora(self) -> LoRAConfig:
        options, layers = self.options, self.checkpoint.config.layers
        adapted_layers = 0 if options.adapted_parts == {"head"} else options.lora_layers or layers
        return LoRAConfig(
            parts=options.adapted_parts,
            rank=options.lora_r,
            alpha=options.lora_alpha or options.lora_r,
            dropout=options.lora_dropout,
            first_layer=layers - adapted_layers,
        )
