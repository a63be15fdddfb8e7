"""Finding a model's folder, and downloading only the files that a step needs."""

import contextlib
import logging
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors, utils

from litlora.checkpoint.tensors import GPTQ_CONFIG_FILE, WEIGHT_FILES, weight_formats
from litlora.errors import CheckpointError
from litlora.files import read_optional_json

_DOWNLOADS = "checkpoints"
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    GPTQ_CONFIG_FILE,
    "quant_config.json",
    "hf_quant_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*",
    *(f"{name}.index.json" for name in WEIGHT_FILES),
]


@dataclass(frozen=True)
class Source:
    """Where a model's files are, and where missing ones can be had."""

    folder: Path
    repo_id: str | None = None
    revision: str | None = None  # The commit, if the folder is in the hub's cache

    @property
    def name(self) -> str:
        """Finds this model again from any working directory."""
        return self.repo_id if self.repo_id and self.revision else str(self.folder)

    @classmethod
    def locate(cls, model: str, token: str | None = None, revision: str | None = None) -> "Source":
        path = Path(model).expanduser()
        if path.parts[:1] == (_DOWNLOADS,) and len(path.parts) == 3:
            source = cls(path.absolute(), "/".join(path.parts[1:]))
            has_tokenizer = source._holds(["tokenizer.json"])
            if not source._holds(["config.json", *["tokenizer_config.json"] * has_tokenizer]):
                source.require_small_files(token)
            elif not has_tokenizer or _may_lack_its_template(path):
                with contextlib.suppress(CheckpointError):  # A plan needs no tokenizer, and a run no template.
                    source.require_small_files(token)
            return source
        if path.is_dir():
            return cls(path.absolute())
        if path.exists():
            raise CheckpointError(f"{model} is a file. Name the model's folder, the one with config.json.")
        if not is_repo_id(model):
            raise CheckpointError(f"There is no folder {model}. Name a Hugging Face folder, or a hub id as org/name.")
        if (_DOWNLOADS / path / "config.json").exists():
            return cls.locate(str(_DOWNLOADS / path), token)
        source = cls(path, model, revision or "main")
        snapshot = source._fetch_small_files(token)
        source = replace(source, folder=snapshot, revision=snapshot.name)
        source._require_processors_template(token)
        return source

    def require(self, names: Sequence[str], token: str | None) -> None:
        """Download those of the files that are absent, where they can be had."""
        if self.repo_id and (absent := [name for name in names if not (self.folder / name).exists()]):
            self._fetch(absent, token)

    def require_small_files(self, token: str | None) -> None:
        """All but the weights. A file that is there stays as it is, since its owner may have edited it."""
        with utils.disable_progress_bars():
            self.require(_SMALL_FILES, token)
        self._require_processors_template(token)

    def _require_processors_template(self, token: str | None) -> None:
        """Mistral Small 3.1 has no other. Where there is one, asking for this would fail an offline run's cache."""
        if "text_config" in read_optional_json(self.folder / "config.json") and not _has_template(self.folder):
            with utils.disable_progress_bars():
                self.require(["chat_template.json"], token)

    def weight_files(self, token: str | None) -> list[Path]:
        """Those of the first format that the folder has in full, or else of the first that can be downloaded."""
        formats = weight_formats(self.folder)
        renamed = [name.replace(".safetensors", ".bin") for name in formats[0]]  # As early LitGPT rewrote them.
        for names in (*formats, renamed):
            if self._holds(names):
                return [self.folder / name for name in names]
        for names in formats:
            self._require_room(names, token)
            self.require(names, token)
            if self._holds(names):
                return [self.folder / name for name in names]
        absent = next(name for name in max(formats, key=len) if not self._holds([name]))
        remedy = "Check the connection to the hub." if self.repo_id else "Check that the folder is complete."
        if self._holds(["lit_model.pth"]):
            remedy = (
                "lit_model.pth is LitGPT's own layout: run `litgpt convert_from_litgpt` on the folder, "
                "and move the model.pth that it writes here as pytorch_model.bin."
            )
        raise CheckpointError(f"{self.name} has no {absent}, nor its weights in another format. {remedy}")

    def _require_room(self, names: Sequence[str], token: str | None) -> None:
        if self.repo_id is None:
            return
        try:
            with utils.disable_progress_bars():
                files = _snapshot(self.repo_id, allow_patterns=list(names), token=token, dry_run=True, **self._place)
        except Exception:
            return  # The download meets the same fault, and explains it.
        needed = sum(file.file_size or 0 for file in files if file.will_download)
        if needed > (free := shutil.disk_usage(self.folder).free):
            elsewhere = "set HF_HOME to a folder on a larger disk" if self.revision else "run from a larger disk"
            raise CheckpointError(
                f"The weights of {self.repo_id} take {needed / 1e9:,.1f} GB, but the disk of {self.folder} has "
                f"{free / 1e9:,.1f} GB free. Make room, {elsewhere}, or choose a quantised version of the model."
            )

    @property
    def _place(self) -> dict[str, Any]:
        return {"revision": self.revision} if self.revision else {"local_dir": self.folder}

    def _holds(self, names: Sequence[str]) -> bool:
        return all((self.folder / name).exists() for name in names)

    def _fetch_small_files(self, token: str | None) -> Path:
        with utils.disable_progress_bars():  # Or every run would begin with one, even with all files in the cache.
            return self._fetch(_SMALL_FILES, token)

    def _fetch(self, patterns: Sequence[str], token: str | None) -> Path:
        assert self.repo_id is not None
        try:
            folder = _snapshot(self.repo_id, allow_patterns=list(patterns), token=token, **self._place)
        except Exception as error:  # The client's own, its HTTP library's and Xet's have no common base.
            raise CheckpointError(_explain(self.repo_id, error)) from None
        return Path(folder)


def _snapshot(repo_id: str, **settings: Any) -> Any:
    """Without the client's warning that no file matched: we often ask for files that only some models have."""

    def is_worth_showing(record: logging.LogRecord) -> bool:
        record.msg, record.args = _without_queries(record.getMessage()), None
        return not record.msg.startswith("No files matched")

    functions = (huggingface_hub.snapshot_download, huggingface_hub.hf_hub_download, utils.http_backoff)
    loggers = [logging.getLogger(function.__module__) for function in functions]
    for logger in loggers:
        logger.addFilter(is_worth_showing)
    try:
        return huggingface_hub.snapshot_download(repo_id, **settings)
    finally:
        for logger in loggers:
            logger.removeFilter(is_worth_showing)


def _may_lack_its_template(folder: Path) -> bool:
    """LitGPT, which writes model_config.yaml, leaves chat_template.jinja on the hub."""
    return (folder / "model_config.yaml").exists() and not _has_template(folder)


def _has_template(folder: Path) -> bool:
    settings = folder / "tokenizer_config.json"
    return (folder / "chat_template.jinja").exists() or bool(read_optional_json(settings).get("chat_template"))


def is_repo_id(name: str) -> bool:
    try:
        utils.validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return True


def _explain(repo_id: str, error: BaseException) -> str:
    # The hub client wraps some refusals in the error for a file that is not in its cache.
    refusal = next((e for e in (error, error.__cause__) if isinstance(e, errors.HfHubHTTPError)), None)
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(refusal, errors.GatedRepoError):
        return f"{repo_id} is gated. Accept its terms at https://huggingface.co/{repo_id}, then {log_in}."
    if isinstance(refusal, errors.RepositoryNotFoundError):
        return f"{repo_id} is neither a folder nor a model on the hub. Check the name. If it is private, {log_in}."
    if refusal is not None and refusal.response.status_code in (401, 403):
        return f"{repo_id} is not a folder, and the hub refused it. If it is gated or private, get access and {log_in}."
    return (
        f"Could not download {repo_id}: {brief_reason(error)}. "
        "Check the connection and the disk and run the command again, or name a local folder."
    )


def brief_reason(error: BaseException) -> str:
    return _without_queries(str(error).partition("\n")[0]).rstrip(".") or type(error).__name__


def _without_queries(text: str) -> str:
    """The query string of a download URL holds a signature, which must not be printed."""
    return re.sub(r"\?\S+", "", text)
