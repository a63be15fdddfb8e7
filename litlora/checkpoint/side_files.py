"""The files beside a model's or an adapter's weights."""

import contextlib
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import utils

from litlora.chat_format.tokenizer import Tokenizer
from litlora.checkpoint.hub import Source
from litlora.checkpoint.quantised import CONFIG_KEYS
from litlora.errors import CheckpointError
from litlora.files import read_json, read_optional_json, write_json

# llama.cpp's converter needs tokenizer.model for Gemma, and a multimodal model needs its processor's settings.
CARRIED_FILES = (
    "tokenizer.model",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    *(name + suffix for name in ("LICENSE", "NOTICE", "USE_POLICY") for suffix in ("", ".txt", ".md")),
)
_DROPPED_SETTINGS = (*CONFIG_KEYS, "auto_map", "_name_or_path")  # The folder holds no code for an auto_map.
# These say where the tokenizer came from, or repeat what tokenizer.json and the template's own file hold.
_DROPPED_TOKENIZER_SETTINGS = re.compile(
    r".*_file|.*name_or_path|auto_map|tokenizer_class|backend|is_local|local_files_only|cache_dir|token|use_auth_token"
    r"|chat_template|added_tokens_decoder|add_[be]os_token"
)
_PADS_LEFT = re.compile(r"(CodeLlama|Llama|Gemma|Cohere)Tokenizer(Fast)?")  # By default, unlike the class we save
_TOKEN_FLAGS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


def write_config(folder: Path, base: Source, dtype: torch.dtype, tied_head: bool, vocab_size: int) -> None:
    name = str(dtype).removeprefix("torch.")
    config = read_json(base.folder / "config.json")
    text = config.get("text_config") or config
    text["vocab_size"] = vocab_size
    for part in (config, text):  # A multimodal model has these in both places.
        part.update(dtype=name, torch_dtype=name, tie_word_embeddings=tied_head)
        if "tie_embedding" in part:  # LFM2's name, which wins
            part["tie_embedding"] = tied_head
        for key in _DROPPED_SETTINGS:
            part.pop(key, None)
    write_json(folder / "config.json", config)


def configured_stop_ids(folder: Path) -> set[int]:
    config = read_optional_json(folder / "config.json")
    return _stop_ids(read_optional_json(folder / "generation_config.json"), config, config.get("text_config") or {})


def save_tokenizer(folder: Path, tokenizer: Tokenizer, *origins: Path) -> None:
    """As it was trained, with the settings that only other programs read. Later `origins` override earlier ones."""
    tokenizer.save(folder)
    settings = read_json(folder / "tokenizer_config.json")
    for origin in origins:
        settings |= _tokenizer_settings(origin)
    write_json(folder / "tokenizer_config.json", settings | tokenizer.special_tokens)


def write_tokenizer(
    folder: Path, base: Source, tokenizer: Tokenizer, token: str | None, adapter: Path | None = None
) -> None:
    """Beside a full model's config, with the sampling defaults and the other files that programs read."""
    _fetch_carried_files(base, token)
    for name in CARRIED_FILES:
        if (base.folder / name).is_file():
            shutil.copyfile(base.folder / name, folder / name)
    origins = [base.folder, adapter] if adapter else [base.folder]
    save_tokenizer(folder, tokenizer, *origins)
    for origin in reversed(origins):
        _add_defaults(folder / "generation_config.json", read_optional_json(origin / "generation_config.json"))
    _add_stop_ids(folder / "config.json", tokenizer)
    # Beside a tokenizer.model, this is where llama.cpp's converter learns of added tokens.
    added = tokenizer.backend.get_added_tokens_decoder()
    decoder = {index: {flag: getattr(added[index], flag) for flag in _TOKEN_FLAGS} for index in sorted(added)}
    _add_defaults(folder / "tokenizer_config.json", {"added_tokens_decoder": decoder})


def _tokenizer_settings(folder: Path) -> dict[str, Any]:
    """Those of its files, over the ones that Transformers infers from tokenizer.json and from the tokenizer's class."""
    stored, definition = (read_optional_json(folder / name) for name in ("tokenizer_config.json", "tokenizer.json"))
    settings: dict[str, Any] = (
        {"padding_side": "left"} if _PADS_LEFT.fullmatch(str(stored.get("tokenizer_class"))) else {}
    )
    for key in ("padding", "truncation"):
        if direction := (definition.get(key) or {}).get("direction"):
            settings[f"{key}_side"] = direction.lower()
    for given in (read_optional_json(folder / "special_tokens_map.json"), stored):
        settings |= {key: _as_text(value) for key, value in given.items() if value not in (None, [], {})}
    return {key: value for key, value in settings.items() if not _DROPPED_TOKENIZER_SETTINGS.fullmatch(key)}


def _as_text(value: Any) -> Any:
    """A token may be given with its flags, which tokenizer.json has too."""
    if isinstance(value, list):
        return list(map(_as_text, value))
    return value.get("content", value) if isinstance(value, dict) else value


def _add_stop_ids(path: Path, tokenizer: Tokenizer) -> None:
    """Some programs read them only from config.json. The first stays first, for those that take just one."""
    config = read_json(path)
    for part in (config, config.get("text_config") or config):
        if added := sorted(tokenizer.stop_ids - _stop_ids(part)):
            own = part.get("eos_token_id")
            part["eos_token_id"] = [*(own if isinstance(own, list) else _stop_ids(part)), *added]
    write_json(path, config)


def _stop_ids(*configs: dict[str, Any]) -> set[int]:
    values = [config.get("eos_token_id") for config in configs]
    ids = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return {item for item in ids if isinstance(item, int) and item >= 0}


def _fetch_carried_files(base: Source, token: str | None) -> None:
    """Quietly, since many models have none of them and every model loads without."""
    verbosity = utils.logging.get_verbosity()
    utils.logging.set_verbosity_error()
    try:
        with contextlib.suppress(CheckpointError), utils.disable_progress_bars():
            base.require(CARRIED_FILES, token)
    finally:
        utils.logging.set_verbosity(verbosity)


def _add_defaults(path: Path, defaults: dict[str, Any]) -> None:
    defaults.pop("_from_model_config", None)  # Transformers 4 would then take the stop tokens from config.json.
    write_json(path, defaults | read_json(path))
