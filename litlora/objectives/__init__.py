"""What a run optimises. A new objective is a file here, and a row of `BUILT_IN`."""

import dataclasses
from typing import get_args

from litlora.data.examples import DataKind
from litlora.errors import OptionError
from litlora.objectives.dpo import DPO
from litlora.objectives.grpo import GRPO
from litlora.objectives.kto import KTO
from litlora.objectives.objective import Answers, Objective, Supervised
from litlora.objectives.orpo import ORPO
from litlora.objectives.simpo import SimPO
from litlora.options.objective import FROM_PYTHON, ObjectiveOptions
from litlora.options.run import FinetuneOptions

__all__ = ["DPO", "GRPO", "KTO", "ORPO", "Answers", "Objective", "SimPO", "Supervised"]

BUILT_IN: dict[str, type[Objective]] = {
    "sft": Supervised,
    "dpo": DPO,
    "simpo": SimPO,
    "orpo": ORPO,
    "kto": KTO,
    "grpo": GRPO,
}
_OF_SAMPLING = ("rewards", "reward_weights", "num_generations", "max_new_tokens")


def objective_of(options: FinetuneOptions) -> Objective:
    """It refuses the options that this objective has no use for."""
    settings, name = options.objective, options.objective.name
    given = {key: value for key, value in dataclasses.asdict(settings).items() if value is not None and key != "name"}
    objective = _unconfigured(settings)
    own = {key: given.pop(key) for key in settings_of(objective) if key in given}
    objective = dataclasses.replace(objective, **own) if own else objective  # type: ignore[type-var]
    if unused := [key for key in given if not _takes(objective, key)]:
        users = " or ".join(key for key, kind in BUILT_IN.items() if _takes(kind(), unused[0]))
        raise OptionError(
            f"objective.{unused[0]} does not apply to the objective {name}. Remove it, or give --objective {users}."
        )
    if own.get("beta") == 0 and objective.data != "prompts":
        raise OptionError(f"With an objective.beta of 0, {name} would learn no preference. Give a positive one.")
    if options.method == "full" and not objective.is_supervised:
        raise OptionError(f"finetune_full is always supervised. For the objective {name}, use finetune_lora.")
    if objective.data == "labelled" and objective.uses_reference and options.train.global_batch_size < 2:
        raise OptionError(f"{name} estimates its KL term from a step's other rows. Raise train.global_batch_size.")
    _check_data_options(options, objective)
    return objective


def settings_of(objective: Objective) -> dict[str, object]:
    """Its fields that are also options."""
    options = {option.name for option in dataclasses.fields(ObjectiveOptions)} - {"name", *_OF_SAMPLING}
    return {
        name: getattr(objective, name) for name in getattr(objective, "__dataclass_fields__", ()) if name in options
    }


def _takes(objective: Objective, option: str) -> bool:
    return option in settings_of(objective) or (objective.data == "prompts" and option in _OF_SAMPLING)


def _unconfigured(settings: ObjectiveOptions) -> Objective:
    if (given := settings.code.objective) is not None:
        if not isinstance(given, Objective):
            raise OptionError(f"objective takes a name or an instance of litlora.Objective, not {given!r:.60}.")
        for name, allowed in {"data": get_args(DataKind), "mean_over": ("answers", "tokens")}.items():
            if getattr(given, name) not in allowed:
                raise OptionError(f"The objective's {name} is {getattr(given, name)!r:.60}. Use one of {allowed}.")
        return given
    if settings.name.startswith(FROM_PYTHON):
        raise OptionError(
            f"The objective {settings.name.removeprefix(FROM_PYTHON)} was given from Python, and a recipe keeps only "
            "its name. Pass it again as objective=..."
        )
    if settings.name not in BUILT_IN:
        raise OptionError(f"objective is {settings.name!r:.60}. Use one of {', '.join(BUILT_IN)}.")
    return BUILT_IN[settings.name]()


def _check_data_options(options: FinetuneOptions, objective: Objective) -> None:
    data, kind = options.data, objective.data
    unused = {
        "rejected_field": data.rejected_field and kind not in ("pairs", "labelled"),
        "mask_prompt": not data.mask_prompt and kind != "answers",
        "labels": data.labels and kind != "answers",
        "skip_by_label": data.skip_by_label is not None and kind in ("labelled", "prompts"),
    }
    if name := next((name for name, is_unused in unused.items() if is_unused), None):
        raise OptionError(f"data.{name} does not apply to the objective {options.objective.name}. Remove it.")
