"""What a path names: a plain model, or an adapter with its base model and the prompt format of its run."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import yaml

from litlora.adapters.folding import fold
from litlora.adapters.peft import CONFIG_FILE, StoredAdapter
from litlora.chat_format.template import Style
from litlora.chat_format.tokenizer import Tokenizer
from litlora.checkpoint.folder import Checkpoint
from litlora.checkpoint.side_files import configured_stop_ids
from litlora.data.prepare import STYLE_NAMES
from litlora.errors import CheckpointError, OptionError
from litlora.options.data import DataOptions
from litlora.options.parser import PathLike
from litlora.options.recipes import read_recipe
from litlora.runs.folder import RECIPE_FILE, trained_folder

_FIELD_OPTIONS = {"prompt_field", "response_field", "messages_field", "text_field"}
_ROW_READING_OPTIONS = {
    "system_prompt",
    "prompt_template",
    "labels",
    "response_marker",
    "mask_prompt",
    "keep_reasoning",
    "skip_refused_rows",
    "skip_by_label",
    "allow_json",
}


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
            checkpoint = Checkpoint.open(str(base_model), token)
            return cls.of(checkpoint, adapter.for_named_base(checkpoint))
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
        # TRL saves a tokenizer without generation_config.json, which alone has the end of a turn in some models.
        stop_ids = tokenizer.stop_ids | configured_stop_ids(folder) | configured_stop_ids(checkpoint.source.folder)
        tokenizer = replace(tokenizer, stop_ids=stop_ids)
        recipe = read_recipe(folder / RECIPE_FILE) if (folder / RECIPE_FILE).exists() else {}
        return cls(checkpoint, adapter and adapter.on(checkpoint), tokenizer, recipe)

    @property
    def folder(self) -> Path:
        """The adapter's, or else the model's."""
        return self.checkpoint.source.folder if self.adapter is None else self.adapter.folder

    @property
    def quantize(self) -> str | None:
        """The `quantize` option that the adapter was trained with."""
        return self.recipe.get("quantize") if self.adapter and self.checkpoint.scheme is None else None

    @property
    def has_trained_format(self) -> bool:
        """Whether its tokenizer's template is the one that it was trained with, here or in another tool."""
        return bool(self.recipe) or (self.adapter is not None and (self.adapter.folder / "tokenizer.json").exists())

    @property
    def template_name(self) -> str:
        """What its tokenizer's template is, in words. A run saves one of our styles as a template too."""
        if not self.has_trained_format:
            return "the model's chat template"
        own = (style for style in get_args(Style) if self.tokenizer.style_template(style) == self.tokenizer.template)
        style = next(own, self._run_data.get("prompt_style"))
        return (
            f"{(STYLE_NAMES | {'text': 'no chat format'}).get(str(style), 'the saved chat template')}, as in training"
        )

    @property
    def _run_data(self) -> Mapping[str, Any]:
        run = self.recipe.get("data")
        return run if isinstance(run, Mapping) else {}

    @cached_property
    def reading(self) -> DataOptions:
        """The run's options for reading rows and asking."""
        return self.data_options({})

    def data_options(self, given: Mapping[str, Any]) -> DataOptions:
        """The run's options for reading rows, overridden by `given`. Its template comes with the tokenizer."""
        kept = {*_ROW_READING_OPTIONS, *(() if given.keys() & _FIELD_OPTIONS else _FIELD_OPTIONS)}
        if given.keys() & (_FIELD_OPTIONS - {"text_field"}) or given.get("mask_prompt") is False:
            kept.remove("response_marker")
        if "response_marker" in given:
            kept.remove("mask_prompt")
        if any(given.get(name) for name in ("messages_field", "text_field", "response_marker")):
            kept.remove("prompt_template")
        inherited = {name: self._run_data[name] for name in kept if name in self._run_data}
        return DataOptions(**inherited | dict(given))

    def write_reading(self, folder: Path) -> None:
        """Save the recipe's options for reading rows, which hold no paths, beside a model made from this one."""
        if self.recipe:
            data = {name: getattr(self.reading, name) for name in sorted(_FIELD_OPTIONS | _ROW_READING_OPTIONS)}
            (folder / RECIPE_FILE).write_text(yaml.safe_dump({"data": data}, allow_unicode=True), encoding="utf-8")

    def require_token(self, token: int) -> None:
        self._resized.require_token(token, self.adapter.settings.tokens if self.adapter else ())

    @cached_property
    def _resized(self) -> Checkpoint:
        return self.checkpoint if self.adapter is None else fold(self.adapter, self.checkpoint)[1]

    def require_adapter(self, option: str) -> None:
        if self.adapter is None:
            name = self.checkpoint.source.name
            raise OptionError(f"{option} needs an adapter, but {name} is a plain model. Name a run's folder instead.")
