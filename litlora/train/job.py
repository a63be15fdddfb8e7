"""What the caller's process prepares and hands to every rank: options, base model, tokenised data and folder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from litlora.chat_format.tokenizer import Tokenizer
from litlora.checkpoint.folder import WeightedCheckpoint
from litlora.data.examples import Examples
from litlora.data.prepare import PreparedData
from litlora.errors import InputError, OptionError
from litlora.options.run import FinetuneOptions
from litlora.parallel.devices import Devices
from litlora.planner.inputs import PlanInputs
from litlora.runs.identity import Identity
from litlora.runs.state import State
from litlora.train.result import Result

Split = Literal["train", "val"]
_ROW_NUMBERS, _NAMED_ROWS = "row_numbers.npy", 32


@dataclass(frozen=True)
class Job:
    options: FinetuneOptions
    checkpoint: WeightedCheckpoint  # The base model, as in `checkpoint_dir`
    tokenizer: Tokenizer
    devices: Devices
    out_dir: Path
    examples_dir: Path  # Holds `train` and perhaps `val`, which the ranks memory-map
    identity: Identity
    state: State | None = None  # The training checkpoint to resume from
    early_outcome: Result | InputError | None = None  # If out_dir holds the finished run, or can't be used
    restarts: int = 0  # After running out of memory
    has_callbacks: bool = False  # The functions themselves stay in the caller's process.
    has_metrics: bool = False
    # Under a launcher, rebuilds this job with rank 0's date and chat template. Only rank 0 sees those in out_dir.
    prepare_again: Callable[[dict[str, Any]], "Job"] | None = None

    @cached_property
    def train(self) -> Examples:
        return Examples.open(self.examples_dir / "train")

    @cached_property
    def val(self) -> Examples | None:
        return Examples.open(self.examples_dir / "val") if (self.examples_dir / "val").exists() else None

    @cached_property
    def inputs(self) -> PlanInputs:
        return PlanInputs(self.options, self.checkpoint, self.train, self.val, tokens=tuple(self.tokenizer.trained))

    def return_early(self) -> Result:
        assert self.early_outcome is not None
        if isinstance(self.early_outcome, InputError):
            raise self.early_outcome
        return self.early_outcome

    def row_numbers(self, split: Split, examples: Sequence[int]) -> NDArray[np.int64]:
        """Those that `inspect_data` gives their rows."""
        return np.load(self.examples_dir / split / _ROW_NUMBERS, mmap_mode="r")[getattr(self, split).rows_of(examples)]

    def name_rows(self, examples: Sequence[int]) -> str:
        numbers = np.unique(self.row_numbers("train", examples)).tolist()
        more = f" and {len(numbers) - _NAMED_ROWS} more" if len(numbers) > _NAMED_ROWS else ""
        return f"row{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:_NAMED_ROWS]))}{more}"


def save_examples(folder: Path, data: PreparedData) -> None:
    """Fill a job's `examples_dir`."""
    try:
        for split, traced in {"train": data.traced_train, "val": data.traced_val}.items():
            if traced is not None:
                traced.examples.save(folder / split)
                np.save(folder / split / _ROW_NUMBERS, traced.row_numbers)
    except OSError as error:
        raise OptionError(
            f"Can't keep the tokens in {folder}: {error.strerror or error}. Point TMPDIR at a disk with room."
        ) from None
