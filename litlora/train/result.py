"""What a run returns, and keeps as `summary.json`."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from litlora.checkpoint.files import write_json
from litlora.planner.plan import Plan
from litlora.train.memory import RankMemory


@dataclass(frozen=True)
class Validation:
    step: int
    loss: float


@dataclass(frozen=True)
class Result:
    out_dir: Path
    adapter_dir: Path
    steps: int
    skipped_steps: int  # Updates whose gradient was not finite, and which changed nothing
    train_loss: list[float] = field(repr=False)  # One token-weighted mean per update
    val_loss: float | None  # After the last update, over all validation rows
    validations: list[Validation] = field(repr=False)
    tokens: int
    trained_tokens: int
    train_seconds: float  # Without loading, validating and saving
    tokens_per_second: float
    plan: Plan
    ranks: list[RankMemory]

    def save(self) -> None:
        # JSON has no NaN or infinity, so such a loss becomes null.
        summary = json.loads(json.dumps(asdict(self), default=str), parse_constant=lambda _: None)
        write_json(self.out_dir / "summary.json", summary)
