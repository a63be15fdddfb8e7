"""What a run returns, and keeps as `summary.json`."""

import json
import math
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from litlora.errors import CheckpointError
from litlora.files import read_json
from litlora.planner.plan import Plan
from litlora.report.page import render_notebook
from litlora.runs import atomic
from litlora.runs.folder import FINAL, SUMMARY_FILE
from litlora.runs.foreign import publish_result
from litlora.train.memory import RankMemory

# Why the loop ended. "early" is by `eval.patience`. The last two raise, and leave a report but no summary.json.
Ending = Literal["complete", "early", "max_time", "callback", "signal", "diverged"]


@dataclass(frozen=True)
class Validation:
    step: int
    loss: float
    rows: int  # Validations with the same count read the same rows, so their losses compare.
    metrics: dict[str, float] = field(default_factory=dict)  # The objective's, and the user's scores of answers


@dataclass(frozen=True)
class Seconds:
    """Where rank 0's time went. The first three make up `train_seconds`."""

    data: float
    compute: float
    waiting: float  # For other ranks
    validation: float
    saving: float  # The time that checkpoints stalled training, since the run was last started


@dataclass(frozen=True)
class Result:
    out_dir: Path
    adapter_dir: Path
    steps: int
    ending: Ending
    adapter_step: int  # The last, or the best after an early stop
    skipped_steps: int  # Those whose gradient was not finite, and which changed nothing
    train_loss: list[float] = field(repr=False)  # The objective's, one mean per step
    val_loss: float | None  # Of the final adapter, over all validation rows
    validations: list[Validation] = field(repr=False)
    tokens: int
    trained_tokens: int
    train_seconds: float  # Without loading, validating and saving
    tokens_per_second: float
    seconds: Seconds
    plan: Plan
    ranks: list[RankMemory]
    # One mean per step: of the samples' rewards, and of each of the objective's metrics
    train_reward: list[float] = field(default_factory=list, repr=False, kw_only=True)
    train_metrics: dict[str, list[float]] = field(default_factory=dict, repr=False, kw_only=True)

    @property
    def model_dir(self) -> Path:
        """`final/`, by a name that suits full fine-tuning."""
        return self.adapter_dir

    def save(self) -> None:
        # JSON has no NaN or infinity, so such a loss becomes null.
        summary = json.loads(json.dumps(asdict(self), default=str), parse_constant=lambda _: None)
        atomic.write_text(self.out_dir / SUMMARY_FILE, json.dumps(summary, indent=2) + "\n", publish_result)

    @classmethod
    def read(cls, out_dir: Path) -> "Result":
        try:
            result = _from_json(cls, read_json(out_dir / SUMMARY_FILE))
        except (TypeError, AttributeError):
            raise CheckpointError(
                f"The run in {out_dir} is finished, but its summary.json is damaged or of another version."
            ) from None
        return replace(result, out_dir=out_dir, adapter_dir=out_dir / FINAL)  # The folder may have moved.

    def _repr_html_(self) -> str:
        return render_notebook(asdict(self))

    def closing_lines(self) -> str:
        table, predicted = [], self.plan.predicted_peak_gib
        for rank in self.ranks:
            sizes = {"weights": rank.weights_gib, "steady": rank.steady_gib, "peak": rank.peak_gib}
            sizes |= {"reserved": rank.reserved_gib}
            figures = (f"{name} {gib:.{1 if gib >= 10 else 2}f} GiB" for name, gib in sizes.items())
            table.append(f"Rank {rank.rank} | {' | '.join(figures)} | predicted {predicted:.1f} GiB")
        spent = asdict(self.seconds)
        shares = " | ".join(f"{name} {seconds / sum(spent.values()):.1%}" for name, seconds in spent.items())
        speed = f"{self.tokens:,} tokens in {self.train_seconds:.1f} s ({self.tokens_per_second:,.0f} tok/s)"
        trained = "adapter" if self.plan.memory.weights_gib else "model"
        return "\n".join([*table, f"Time | {shares}", f"Trained on {speed}.\nThe {trained} is in {self.adapter_dir}"])


def _from_json(kind: Any, value: Any) -> Any:
    if isinstance(kind, type) and is_dataclass(kind):
        return kind(**{f.name: _from_json(f.type, value[f.name]) for f in fields(kind) if f.name in value})
    if get_origin(kind) is list:
        return [_from_json(get_args(kind)[0], item) for item in value]
    if get_origin(kind) is dict:
        return {name: _from_json(get_args(kind)[1], item) for name, item in value.items()}
    return math.nan if kind is float and value is None else value
