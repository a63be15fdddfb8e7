"""The model card and the public recipe. They hold a run's numbers and switches, and no path or text of the user's
except the prompt format and a classifier's labels.
"""

import re
from pathlib import Path
from typing import Any, Literal

import huggingface_hub
import jinja2
import yaml

from litlora.checkpoint.hub import is_repo_id
from litlora.errors import CheckpointError
from litlora.files import read_json, read_optional_json
from litlora.runs.folder import ADAPTER_FILES, FINAL, RECIPE_FILE, SUMMARY_FILE

Kind = Literal["adapter", "merged", "gguf", "full"]
# Every other text in a recipe is left out, so that a new option is private until it is named here.
ASKED_WITH = ("system_prompt", "prompt_template", "labels")  # The adapter can't be asked properly without them.
_PUBLIC_TEXTS = {"method", "precision", "quantize", "matmul", "wrap_policy", "lora_target_modules"}
_PUBLIC_TEXTS |= {
    "objective.name",
    "optimizer.name",
    "train.lr_schedule",
}  # A rate means nothing without its optimizer.
_PUBLIC_TEXTS |= {f"data.{name}" for name in ("prompt_style", "response_marker", *ASKED_WITH)}
_TARGETS = re.compile("lora_(query|key|value|projection|mlp|target_modules)")
_SHOWN = re.compile(
    r"lora_|objective\.|optimizer\.|precision|quantize|seed|"
    r"train\.(global_batch_size|epochs|max_seq_length|max_norm|.*lr)"
)
_FIGURES = ("steps", "tokens", "trained_tokens")
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("litlora.export", ""), trim_blocks=True, keep_trailing_newline=True
)


def hub_id(model: str | None) -> str | None:
    """The hub id of a model that is named by that id, or by the folder that it was downloaded to."""
    path = Path(model or "")
    if cached := re.search(r"/models--([^/]+)/snapshots/", path.as_posix()):
        name = cached[1].replace("--", "/")
    elif path.parts[-3:-2] == ("checkpoints",) and not (path / RECIPE_FILE).exists():  # A recipe means trained here.
        name = "/".join(path.parts[-2:])
    else:
        name = "" if path.exists() else path.as_posix()
    return name if is_repo_id(name) else None


def public_recipe(folder: Path) -> dict[str, Any]:
    path = folder / RECIPE_FILE
    try:
        recipe = yaml.safe_load(path.read_bytes()) if path.exists() else {}
    except (OSError, yaml.YAMLError):
        recipe = None
    if not isinstance(recipe, dict):
        raise CheckpointError(f"Can't read {path} as a recipe. Fix or remove it.")
    recipe.pop("access_token", None)
    if isinstance(data := recipe.get("data"), dict):
        data.pop("weights", None)  # They mean nothing without the paths.
    return _public(recipe)


def _public(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    public: dict[str, Any] = {}
    for name, value in settings.items():
        items = value if isinstance(value, list) and value else [value]
        if isinstance(value, dict):
            if group := _public(value, f"{prefix}{name}."):
                public[name] = group
        elif all(isinstance(item, int | float) for item in items) or (f"{prefix}{name}" in _PUBLIC_TEXTS and value):
            public[name] = value
    return public


def _is_multimodal(folder: Path) -> bool:
    """`AutoModelForCausalLM` refuses some of these, and loads others under names that the adapter lacks."""
    adapter, config = (read_optional_json(folder / name) for name in (ADAPTER_FILES[0], "config.json"))
    targets = [adapter.get(key) for key in ("target_modules", "target_parameters")]
    return "text_config" in config or ".language_model." in str(targets)


def model_card(kind: Kind, folder: Path, base: str | None, drift: float | None = None) -> str:
    """`folder` is where the run saved its weights, and `base` is a hub id."""
    recipe = public_recipe(folder)
    groups = {name: group for name, group in recipe.items() if isinstance(group, dict)}
    flat = recipe | {f"{name}.{key}": value for name, group in groups.items() for key, value in group.items()}
    if "lora_target_modules" in flat:  # It overrides the switches, and a regular expression would break the table.
        flat = {name: value for name, value in flat.items() if not _TARGETS.fullmatch(name)}
    metadata = huggingface_hub.ModelCardData(
        base_model=base,
        library_name={"adapter": "peft", "gguf": None}.get(kind, "transformers"),
        pipeline_tag="text-generation",
        tags=["litlora", *{"full": [], "gguf": ["lora", "gguf"]}.get(kind, ["lora"])],
    )
    return _TEMPLATES.get_template("card.md.jinja").render(
        metadata=metadata.to_yaml(),
        kind=kind,
        multimodal=_is_multimodal(folder),
        base=base,
        drift=drift,
        asked_with=[name for name in ASKED_WITH if f"data.{name}" in flat],
        settings={name: value for name, value in flat.items() if _SHOWN.match(name) and value is not False},
        **_figures(folder),
    )


def _figures(folder: Path) -> dict[str, Any]:
    """The summary is of the run's end, so it says nothing of an earlier checkpoint."""
    path = folder.parent / SUMMARY_FILE
    summary = read_json(path) if folder.name == FINAL and path.exists() else {}
    validations = summary.get("validations") or []
    ends: dict[str, Any] = {"before": next((each for each in validations if each.get("step") == 0), {})}
    ends["after"] = validations[-1] if summary.get("val_loss") is not None and validations else {}
    # The objective's own first metric. A policy's loss says nothing.
    names = ["reward"] if summary.get("train_reward") else ["loss", *list(summary.get("train_metrics") or ())[:1]]
    values = {
        f"{name} {end}": ((each.get("metrics") or {}) | each).get(name) for name in names for end, each in ends.items()
    }
    return _numbers({name: summary.get(name) for name in _FIGURES}) | {"validation": _numbers(values)}


def _numbers(figures: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in figures.items() if isinstance(value, int | float)}
