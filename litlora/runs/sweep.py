"""A sweep's record of its trials, which is kept as `logs/sweep.json`."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from litlora.errors import CheckpointError
from litlora.files import read_json
from litlora.runs import atomic
from litlora.runs.folder import SWEEP_FILE


@dataclass
class Trial:
    settings: dict[str, Any]  # By dotted name: those of the grid, and the optimizer's name and rate
    # Held-out losses, by the percentage of its steps that it had made. Infinite if it had diverged.
    losses: dict[int, float] = field(default_factory=dict)
    steps: int = 0  # How many it has made
    outcome: Literal["running", "dropped", "diverged", "finished", "best"] = "running"


def write_trials(folder: Path, trials: list[Trial]) -> None:
    # JSON has no infinity, so such a loss becomes null.
    record = json.loads(json.dumps({"trials": list(map(asdict, trials))}), parse_constant=lambda _: None)
    atomic.write_text(folder / SWEEP_FILE, json.dumps(record, indent=2) + "\n")


def read_trials(folder: Path) -> list[Trial]:
    try:
        trials = [Trial(**trial) for trial in read_json(folder / SWEEP_FILE)["trials"]]
        for trial in trials:
            trial.losses = {int(at): math.inf if loss is None else loss for at, loss in trial.losses.items()}
    except (KeyError, TypeError, AttributeError, ValueError):
        raise CheckpointError(f"{folder / SWEEP_FILE} is damaged. Leave out --resume to start a new sweep.") from None
    return trials
