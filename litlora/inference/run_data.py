"""A run's own data, read again as the run read it: its held-out rows, and the prompts that it trained on."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from litlora.data.prepare import PreparedData, TemplateState, prepare
from litlora.errors import DataError, InputError, OptionError
from litlora.inference.source import ModelSource
from litlora.options.data import DataOptions
from litlora.options.parser import check_options
from litlora.options.recipes import read_recipe
from litlora.runs.folder import RECIPE_FILE, STATE_FILE, Run, identity_files
from litlora.runs.identity import Identity
from litlora.runs.state import State, recorded_identity
from litlora.runs.trained_prompts import read_trained_prompts

_REMEDY = "Name the rows to measure on with --data FILE"


@dataclass(frozen=True)
class RunData:
    source: ModelSource
    options: DataOptions
    identity: Identity
    access_token: str | None

    @classmethod
    def of(cls, source: ModelSource, access_token: str | None) -> "RunData":
        folder = source.folder
        if "train" not in source.recipe or not (records := identity_files(folder)):
            raise OptionError(
                f"There is nothing to measure on, as {folder} is not in a run's folder, which records the held-out "
                f"rows. {_REMEDY}, or give --tasks for lm-evaluation-harness."
            )
        if (objective := (source.recipe.get("objective") or {}).get("name", "sft")) != "sft":
            raise OptionError(
                f"The run's objective was {objective}, whose figures on the held-out rows are in its summary.json. "
                f"For the loss and exact match of supervised training: {_REMEDY[0].lower()}{_REMEDY[1:]}."
            )
        is_checkpoint = folder / STATE_FILE in records
        identity = State.open(folder).identity if is_checkpoint else recorded_identity(Run.at(folder.parent))
        options = check_options(DataOptions, source.recipe.get("data") or {})
        # The saved tokenizer has the template that these chose, even if its file is gone.
        options = replace(options, prompt_style="auto", chat_template=None, template_kwargs={})
        return cls(source, options, identity, access_token)

    def held_out(self) -> PreparedData:
        """Data whose validation split is the run's."""
        if self.identity.val == "absent":
            raise OptionError(f"The run held out no rows, and had no validation data. {_REMEDY}.")
        return self.verified()

    def verified(self) -> PreparedData:
        try:
            data = self.read(self.options)
        except DataError as error:
            raise DataError(f"The run's data has moved or changed. {error} {_REMEDY}, or put that back.") from None
        if not self.identity.has_tokens(data.train, data.val):
            names = " and ".join(stats.name for stats in data.stats)
            raise DataError(
                f"The run's data has changed: {names} no longer gives the tokens that the run read, so its held-out "
                f"rows can't be told. {_REMEDY}, or put the earlier data back."
            )
        return data

    def read(self, options: DataOptions) -> PreparedData:
        source, outside = self.source, self.identity.outside or {}
        # The saved template may begin with defaults that were taken from the rows, and that the run rendered without.
        began_with, saved = outside.get("template"), source.tokenizer.template
        template = began_with if began_with and saved and saved.source.endswith(began_with) else None
        return prepare(
            options,
            source.tokenizer,
            max_seq_length=source.recipe["train"].get("max_seq_length") or source.checkpoint.config.context,
            seed=self.identity.options["seed"],
            access_token=self.access_token,
            outside=TemplateState(template, outside.get("times", {})),
        )


def trained_prompts(source: ModelSource, access_token: str | None) -> NDArray[np.int64] | None:
    """Their digests, or None where they can't be known."""
    if (digests := read_trained_prompts(source.folder)) is None:
        with contextlib.suppress(InputError):
            digests = RunData.of(source, access_token).verified().traced_train.prompts
    return None if digests is None else with_earlier_prompts(source, digests)


def with_earlier_prompts(source: ModelSource, digests: NDArray[np.int64]) -> NDArray[np.int64]:
    """Add those of the runs that this one went on from, as far as they are still there. Their splits may differ."""
    recipe, seen = source.recipe, set()
    while start := recipe.get("initial_adapter") or recipe.get("checkpoint_dir"):
        folder = Path(str(start))
        if folder in seen or (earlier := read_trained_prompts(folder)) is None:
            break
        seen.add(folder)
        digests = np.union1d(digests, earlier)
        recipe = read_recipe(folder / RECIPE_FILE) if (folder / RECIPE_FILE).exists() else {}
    return digests
