"""Everything that was settled before the ranks started."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from litlora.checkpoint.folder import WeightedCheckpoint
from litlora.checkpoint.tokenizer import Tokenizer
from litlora.data.examples import Examples
from litlora.options.run import FinetuneOptions
from litlora.parallel.devices import Devices
from litlora.planner.request import Request


@dataclass(frozen=True)
class Job:
    options: FinetuneOptions
    checkpoint: WeightedCheckpoint
    tokenizer: Tokenizer
    devices: Devices
    out_dir: Path
    examples_dir: Path  # Holds `train` and perhaps `val`, which the ranks map instead of each getting a copy
    memory_share: float = 1.0  # Of the memory, to plan with. Less after running out

    @cached_property
    def train(self) -> Examples:
        return Examples.open(self.examples_dir / "train")

    @cached_property
    def val(self) -> Examples | None:
        return Examples.open(self.examples_dir / "val") if (self.examples_dir / "val").exists() else None

    @property
    def request(self) -> Request:
        return Request(self.options, self.checkpoint, self.train, self.val)
