"""What a path names: a plain model, or an adapter with its base model and the prompt format of its run."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from litlora.checkpoint.adapter import CONFIG_FILE, StoredAdapter
from litlora.checkpoint.folder import Checkpoint
from litlora.checkpoint.tokenizer import Tokenizer
from litlora.errors import CheckpointError, OptionError
from litlora.options.data import DataOptions
from litlora.options.parsing import PathLike
from litlora.options.recipes import read_recipe
from litlora.resume.state import saved_steps, step_folder

RECIPE_FILE = "hyperparameters.yaml"
_FIELDS = {"prompt_field", "response_field", "messages_field", "text_field"}
_READING = {"response_marker", "mask_prompt", "keep_reasoning", "skip_refused_rows"}


@dataclass(frozen=True)
class ModelSource:
    """Opening one reads no weights."""

    checkpoint: Checkpoint
    adapter: StoredAdapter | None
    tokenizer: Tokenizer
    recipe: Mapping[str, Any]  # The run's options, as it wrote them. Empty for a model that was trained elsewhere

    @classmethod
    def open(cls, path: PathLike, base_model: PathLike | None = None, token: str | None = None) -> "ModelSource":
        folder = trained_folder(path)
        if not (folder / CONFIG_FILE).exists():
            if base_model is not None:
                raise OptionError(f"base_model was given, but {path} is not an adapter: it has no {CONFIG_FILE}.")
            checkpoint = Checkpoint.open(str(folder if folder.is_dir() else path), token)
            return cls.of(checkpoint, None)
        adapter = StoredAdapter.open(folder)
        if base_model is not None:
            return cls.of(Checkpoint.open(str(base_model), token), adapter)
        if not adapter.base_model:
            raise CheckpointError(f"The adapter in {folder} does not name its base model. Pass base_model.")
        try:
            checkpoint = Checkpoint.open(str(adapter.base_model), token, adapter.revision)
        except CheckpointError as error:
            raise CheckpointError(
                f"{error} That is the base model of {path}. If it has moved, pass base_model."
            ) from None
        return cls.of(checkpoint, adapter)

    @classmethod
    def of(cls, checkpoint: Checkpoint, adapter: StoredAdapter | None) -> "ModelSource":
        folder = checkpoint.source.folder if adapter is None else adapter.folder
        tokenizer = Tokenizer.from_folder(folder if (folder / "tokenizer.json").exists() else checkpoint.source.folder)
        recipe = read_recipe(folder / RECIPE_FILE) if (folder / RECIPE_FILE).exists() else {}
        return cls(checkpoint, adapter and adapter.on(checkpoint), tokenizer, recipe)

    @property
    def quantize(self) -> str | None:
        """How the run stored the frozen weights that its adapter has learned to go with."""
        return self.recipe.get("quantize") if self.adapter and self.checkpoint.scheme is None else None

    def data_options(self, given: Mapping[str, Any]) -> DataOptions:
        """`given`, over the run's way of reading rows. Its template is the tokenizer's, so that needs no option."""
        run = self.recipe.get("data")
        kept = {*_READING, *(() if given.keys() & _FIELDS else _FIELDS)}
        if given.keys() & (_FIELDS - {"text_field"}) or given.get("mask_prompt") is False:
            kept.remove("response_marker")
        if "response_marker" in given:
            kept.remove("mask_prompt")
        inherited = {name: run[name] for name in kept if name in run} if isinstance(run, Mapping) else {}
        return DataOptions(**inherited | dict(given))

    def write_reading(self, folder: Path) -> None:
        """For a model made from this one: the part of the recipe that prompts and rows need, which has no path."""
        if self.recipe:
            options = self.data_options({})
            data = {name: getattr(options, name) for name in sorted(_FIELDS | _READING)}
            (folder / RECIPE_FILE).write_text(yaml.safe_dump({"data": data}, allow_unicode=True), encoding="utf-8")

    def require_token(self, token: int) -> None:
        self.checkpoint.require_token(token, self.adapter.settings.tokens if self.adapter else ())

    def require_adapter(self, option: str) -> None:
        if self.adapter is None:
            name = self.checkpoint.source.name
            raise OptionError(f"{option} needs an adapter, but {name} is a plain model. Name a run's folder instead.")


def trained_folder(path: PathLike) -> Path:
    """A run's folder stands for its `final/`."""
    folder = Path(path).expanduser()
    if any((folder / "final" / name).exists() for name in (CONFIG_FILE, "config.json")):
        return folder / "final"
    if not any((folder / name).exists() for name in (CONFIG_FILE, "config.json")) and (steps := saved_steps(folder)):
        raise CheckpointError(
            f"The run in {path} has no final/ yet. Finish it with --resume true, or name a checkpoint such as "
            f"{step_folder(folder, steps[-1])}."
        )
    return folder
