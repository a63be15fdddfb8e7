"""The files beside a whole model's weights."""

import contextlib
import shutil
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import utils

from litlora.checkpoint.files import read_json, write_json
from litlora.checkpoint.hub import Source
from litlora.checkpoint.tokenizer import Tokenizer
from litlora.errors import CheckpointError

# llama.cpp's converter needs tokenizer.model for Gemma, and a multimodal model needs its processor's settings.
CARRIED_FILES = (
    "tokenizer.model",
    "preprocessor_config.json",
    "processor_config.json",
    *(name + suffix for name in ("LICENSE", "NOTICE", "USE_POLICY") for suffix in ("", ".txt", ".md")),
)
_DROPPED_SETTINGS = ("quantization_config", "auto_map", "_name_or_path")  # The folder holds no code for an auto_map.
_CARRIED_TOKENIZER_SETTINGS = ("model_max_length", "add_prefix_space", "extra_special_tokens", "processor_class")
_TOKEN_FLAGS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


def write_config(folder: Path, base: Source, dtype: torch.dtype, tied_head: bool, vocab_size: int) -> None:
    name = str(dtype).removeprefix("torch.")
    config = read_json(base.folder / "config.json")
    text = config.get("text_config") or config
    text["vocab_size"] = vocab_size
    for part in (config, text):  # A multimodal model has these in both places.
        part.update(dtype=name, torch_dtype=name, tie_word_embeddings=tied_head)
        for key in _DROPPED_SETTINGS:
            part.pop(key, None)
    write_json(folder / "config.json", config)


def write_tokenizer(folder: Path, base: Source, tokenizer: Tokenizer, token: str | None) -> None:
    """As it was trained, with the base model's sampling defaults and what other programs read of its files."""
    _fetch_carried_files(base, token)
    for name in CARRIED_FILES:
        if (base.folder / name).is_file():
            shutil.copyfile(base.folder / name, folder / name)
    tokenizer.save(folder)
    _add_defaults(folder / "generation_config.json", _read_optional(base.folder / "generation_config.json"))
    stored = _read_optional(base.folder / "tokenizer_config.json")
    # Beside a tokenizer.model, this is where llama.cpp's converter learns of added tokens.
    added = tokenizer.backend.get_added_tokens_decoder()
    decoder = {index: {flag: getattr(added[index], flag) for flag in _TOKEN_FLAGS} for index in sorted(added)}
    carried = {key: stored[key] for key in _CARRIED_TOKENIZER_SETTINGS if stored.get(key) is not None}
    _add_defaults(folder / "tokenizer_config.json", carried | {"added_tokens_decoder": decoder})


def _fetch_carried_files(base: Source, token: str | None) -> None:
    """Quietly, since many models have none of them and every model loads without."""
    verbosity = utils.logging.get_verbosity()
    utils.logging.set_verbosity_error()
    try:
        with contextlib.suppress(CheckpointError), utils.disable_progress_bars():
            base.require(CARRIED_FILES, token)
    finally:
        utils.logging.set_verbosity(verbosity)


def _read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _add_defaults(path: Path, defaults: dict[str, Any]) -> None:
    defaults.pop("_from_model_config", None)  # Transformers 4 would then take the stop tokens from config.json.
    write_json(path, defaults | read_json(path))
