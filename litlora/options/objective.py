"""The `objective.*` options, and the Python code that a caller may give in them."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, runtime_checkable

from litlora.errors import OptionError, require_positive, require_range

USUAL_GENERATIONS, USUAL_NEW_TOKENS = 8, 256
FROM_PYTHON = "python:"  # Before the name of a function or an objective, which is all that a recipe keeps of it


@dataclass(frozen=True)
class GivenCode:
    objective: Any = None
    rewards: dict[int, Any] = field(default_factory=dict)  # By their place in `objective.rewards`
    foreign_recipe: str | None = None  # If `objective.rewards` is from a recipe that may be someone else's

    def __reduce__(self) -> tuple[Any, ...]:
        """For the ranks. They run no reward, and can't import an objective that a notebook or a script defines."""
        if self.objective is None:
            return GivenCode, ()
        import cloudpickle

        return _unpickled, (cloudpickle.dumps(self.objective),)


def _unpickled(objective: bytes) -> GivenCode:
    import cloudpickle

    return GivenCode(cloudpickle.loads(objective))


@dataclass(frozen=True)
class ObjectiveOptions:
    """What the run optimises."""

    name: str = "sft"
    """`sft` is supervised training. `dpo`, `simpo` and `orpo` learn from a chosen and a rejected answer, `kto` from
    answers that are labelled good or bad, and `grpo` from rewards for the model's own answers. `--objective` is short
    for it. From Python it is also a `litlora.Objective` of your own."""
    beta: float | None = None
    """How near to the reference model `dpo` and `kto` stay (0.1), the weight of `grpo`'s KL penalty (0), the scale of
    `simpo`'s rewards (2), or the weight of `orpo`'s odds ratio (0.1)."""
    sft_weight: float | None = None
    """For `dpo`: the weight of a supervised loss on the chosen answers. Default: 0."""
    gamma: float | None = None
    """For `simpo`: the margin that the chosen answer should lead by. Default: 0.5."""
    desirable_weight: float | None = None
    """For `kto`: the weight of the good answers. Default: 1."""
    undesirable_weight: float | None = None
    """For `kto`: the weight of the bad answers. Default: 1."""
    rewards: list[str] | None = None
    """For `grpo`: `exact_match`, `final_number`, `valid_json`, or `FILE.py:NAME` for a function with TRL's signature.
    From Python, also the functions themselves. Several are added up."""
    reward_weights: list[float] | None = None
    """One for each of `objective.rewards`. Default: 1 each."""
    num_generations: int | None = None
    """For `grpo`: how many answers are sampled for each prompt. Default: 8."""
    max_new_tokens: int | None = None
    """For `grpo`: the most tokens in a sampled answer. Default: twice the data's longest answer, and at least 256
    unless the only reward is `exact_match`."""

    code = GivenCode()  # Not a field, so that no recipe, log or identity sees it

    def __post_init__(self) -> None:
        for name in ("beta", "sft_weight", "gamma", "desirable_weight", "undesirable_weight"):
            require_range(f"objective.{name}", getattr(self, name), 0)
        require_range("objective.num_generations", self.num_generations, 2)
        require_positive("objective.max_new_tokens", self.max_new_tokens)
        weights = self.reward_weights
        if weights is not None and self.rewards and len(weights) != len(self.rewards):
            raise OptionError(f"objective.reward_weights has {len(weights)} numbers for {len(self.rewards)} rewards.")
        if weights is not None and not (any(weights) and all(map(math.isfinite, weights))):
            raise OptionError(f"objective.reward_weights is {weights}. Give finite numbers that are not all 0.")

    def changed(self, code: GivenCode | None = None, **values: Any) -> "ObjectiveOptions":
        """`dataclasses.replace` would lose the code."""
        options = replace(self, **values)
        object.__setattr__(options, "code", code or self.code)
        return options


@runtime_checkable
class HasLoss(Protocol):
    """A `litlora.Objective`, which imports torch."""

    def loss(self, answers: Any) -> Any: ...


def take_code(flags: dict[str, Any]) -> GivenCode:
    """Put names in place of the functions and the objective among these settings, which are by dotted name."""
    objective, rewards = flags.get("objective.name"), flags.get("objective.rewards")
    if isinstance(objective, HasLoss):
        flags["objective.name"] = FROM_PYTHON + name_of(objective)
    listed = rewards if isinstance(rewards, list) else [rewards]
    functions = {place: reward for place, reward in enumerate(listed) if callable(reward)}
    if rewards is not None:
        flags["objective.rewards"] = [FROM_PYTHON + name_of(each) if callable(each) else each for each in listed]
    return GivenCode(objective if isinstance(objective, HasLoss) else None, functions)


def name_of(function: object) -> str:
    function = getattr(function, "func", function)  # Of a functools.partial
    return getattr(function, "__name__", type(function).__name__)
