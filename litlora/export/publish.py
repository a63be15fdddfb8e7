"""Choosing what leaves the machine, and sending it to the hub in one commit."""

import json
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path

import huggingface_hub
import yaml
from huggingface_hub import errors

from litlora.adapters.peft import CONFIG_FILE, WEIGHTS_FILE
from litlora.checkpoint.hub import brief_reason
from litlora.checkpoint.side_files import CARRIED_FILES
from litlora.errors import CheckpointError, LitLoRAError, OptionError
from litlora.export.card import hub_id, model_card, public_recipe
from litlora.files import read_json
from litlora.runs.folder import RECIPE_FILE

Content = Path | bytes
_WEIGHTS = (
    WEIGHTS_FILE,
    "model.safetensors",
    "model-*-of-*.safetensors",
    "model.safetensors.index.json",
    "adapter.gguf",
    "adapter-fused.gguf",
)
_REWRITTEN = (CONFIG_FILE, "config.json", "tokenizer_config.json", "generation_config.json")
_AS_THEY_ARE = (*_WEIGHTS, *CARRIED_FILES, "tokenizer.json", "special_tokens_map.json", "chat_template.jinja")
_PRIVATE = re.compile(r"\bhf_[A-Za-z0-9]{30,}|(?<![\w./~>])(?:~|/home|/Users|/root|/mnt|/tmp)/\w")


def files_to_send(folder: Path, base_model_id: str | None) -> dict[str, Content]:
    """Only files known to belong to a model. Data, logs, reports and optimizer state are never among them."""
    names = sorted(path.name for path in folder.iterdir() if path.is_file()) if folder.is_dir() else []
    if not any(_matches(name, _WEIGHTS) for name in names):
        raise CheckpointError(f"{folder} holds no model. Name a run's final/, or what merge_lora or export_gguf wrote.")
    is_adapter, recipe = CONFIG_FILE in names, public_recipe(folder)
    if base_model_id and not is_adapter and "README.md" in names:
        raise OptionError(f"base_model_id is not used with a finished card. Set base_model in {folder / 'README.md'}.")
    base = base_model_id or (
        hub_id(read_json(folder / CONFIG_FILE).get("base_model_name_or_path")) if is_adapter else None
    )

    files: dict[str, Content] = {name: folder / name for name in names if _matches(name, _AS_THEY_ARE)}
    texts: dict[str, str] = {
        name: (folder / name).read_text("utf-8-sig", "replace") for name in ("README.md", "Modelfile") if name in names
    }
    texts |= {name: _without_paths(folder / name, base) for name in _REWRITTEN if name in names}
    if "Modelfile" in texts:
        texts["Modelfile"] = re.sub(r"(?m)^FROM /.*", "FROM ./model.gguf", texts["Modelfile"])
    if "README.md" not in texts:
        texts["README.md"] = model_card("adapter" if is_adapter else "full", folder, base)
    if recipe:
        texts[RECIPE_FILE] = yaml.safe_dump(({"checkpoint_dir": base} if base else {}) | recipe, sort_keys=False)
    for name, text in texts.items():
        _refuse_private(folder / name, text)
    return dict(sorted((files | {name: text.encode() for name, text in texts.items()}).items()))


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _without_paths(path: Path, base: str | None) -> str:
    config = {key: value for key, value in read_json(path).items() if not key.endswith(("name_or_path", "_file"))}
    if path.name == CONFIG_FILE:
        if read_json(path).get("base_model_name_or_path") != base:
            config["revision"] = None  # It was a commit of another repository.
        config["base_model_name_or_path"] = base
    return json.dumps(config, indent=2) + "\n"


def _refuse_private(path: Path, text: str) -> None:
    """Check what a person or another program wrote. PEFT's own card, for one, names the base model's folder."""
    for number, line in enumerate(text.splitlines(), 1):
        if _PRIVATE.search(line) or re.search(r"^(FROM|ADAPTER|base_model:) +[\"']?/", line):
            raise CheckpointError(
                f"{path}:{number} holds a path of this machine or a token, so nothing was sent. Take that out."
            )


def send(files: Mapping[str, Content], repo_id: str, private: bool, overwrite: bool, token: str | None) -> str:
    """Returns the repository's address."""
    hub = huggingface_hub.HfApi(token=token)
    try:
        address = hub.create_repo(repo_id, private=private, exist_ok=True)
        repo = hub.model_info(address.repo_id)
        present = {file.rfilename for file in repo.siblings or []} - {".gitattributes"}
        if bool(repo.private) != private:  # Making a repository that exists leaves its visibility alone.
            actual = "private" if repo.private else "public"
            raise OptionError(
                f"{repo.id} exists and is {actual}, so nothing was sent. "
                f"Choose another name, or pass --private {str(not private).lower()}."
            )
        if present and not overwrite:
            raise OptionError(f"{repo.id} has files already. Choose another name, or replace them with --overwrite.")
        # An earlier model's files would be loaded in place of this one's, or together with them.
        ours = (*_AS_THEY_ARE, *_REWRITTEN, RECIPE_FILE, "Modelfile")
        stale = [name for name in present - files.keys() if _matches(name, ours)]
        operations: list[huggingface_hub.CommitOperation] = [
            *(huggingface_hub.CommitOperationAdd(name, content) for name, content in files.items()),
            *(huggingface_hub.CommitOperationDelete(name) for name in stale),
        ]
        hub.create_commit(repo.id, operations, commit_message="Upload with litlora")
    except LitLoRAError:
        raise
    except Exception as error:  # The client's own, its HTTP library's and its storage layer's have no common base.
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403):
            raise OptionError(
                f"The hub refused to write to {repo_id}. Log in with `hf auth login` or set HF_TOKEN, "
                "with a token that may write there."
            ) from None
        raise LitLoRAError(f"Could not upload to {repo_id}: {brief_reason(error)}. Run the command again.") from None
    return str(address)
