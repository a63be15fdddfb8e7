"""Finding and reading a recipe: a file, a URL, or the name of one in `config_hub`."""

import difflib
import os
import re
from collections.abc import Mapping
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import yaml

from litlora.errors import OptionError

_HUB = Path(__file__).parents[1] / "config_hub" / "finetune"  # A link in a checkout, and a folder in the wheel
_OF_A_MODEL = ("adapter_config.json", "*.safetensors", "pytorch_model*.bin", "*.gguf")
_MAX_BYTES = 2**20
_TIMEOUT_SECONDS = 30


def hub_recipes() -> dict[str, Path]:
    """By name, such as `llama-3.1-8b/qlora`."""
    return {f"{path.parent.name}/{path.stem}": path for path in sorted(_HUB.glob("*/*.yaml"))}


def shown_name(config: str | os.PathLike[str]) -> str:
    """The name for messages, without the password or token that a URL may hold."""
    name = os.fspath(config)
    return re.sub(r"(?<=//)[^/]*@|\?.*", "", name) if _is_url(name) else name


def may_be_foreign(config: str | os.PathLike[str]) -> bool:
    """Whether it is downloaded, or is part of an adapter or a model, as those from the hub are."""
    if _is_url(name := os.fspath(config)):
        return True
    places = _find(name).absolute(), _find(name).resolve()
    is_cached = any(re.search("/(models|datasets|spaces)--[^/]+/", path.as_posix()) for path in places)
    return is_cached or any(any(path.parent.glob(weights)) for path in places for weights in _OF_A_MODEL)


def read_recipe(config: str | os.PathLike[str]) -> Mapping[str, Any]:
    name = shown_name(config)
    content = _read_bytes(os.fspath(config))
    if len(content) > _MAX_BYTES:
        raise OptionError(f"The recipe {name} is over 1 MiB. Is it a data file? Pass that with --data.")
    try:
        recipe = yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:  # Its own text quotes the line, which may hold a token.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise OptionError(f"{name}:{line} is not valid YAML: {error.problem}. Correct that line.") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise OptionError(f"{name} is not a YAML recipe. Save it as UTF-8 text of `option: value` lines.") from None
    if not isinstance(recipe, dict | None):
        raise OptionError(f"{name} is not a recipe. It should hold `option: value` lines.")
    return recipe or {}


class _Loader(yaml.SafeLoader):
    """Refuses a key that is given twice, of which PyYAML would silently keep the last value."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, lines = super().compose_mapping_node(anchor), dict[str, int]()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in lines:
                    problem = f"the key {key.value!r:.60} is given twice, here and on line {lines[key.value]}"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                lines[key.value] = key.start_mark.line + 1
        return node


def _read_bytes(config: str) -> bytes:
    path = None if _is_url(config) else _find(config)
    try:
        with path.open("rb") if path else urlopen(config, timeout=_TIMEOUT_SECONDS) as file:
            return file.read(_MAX_BYTES + 1)
    except (OSError, ValueError, HTTPException) as error:
        cause = getattr(error, "strerror", None) or getattr(error, "reason", type(error).__name__)
        remedy = "Check the path." if path else "Check the address and the connection."
        raise OptionError(f"Can't read the recipe {shown_name(config)}: {cause}. {remedy}") from None


def _find(config: str) -> Path:
    path = Path(config).expanduser()
    if os.path.exists(path):
        return path
    recipes = hub_recipes()
    name = re.sub(r"^(config_hub/)?finetune/|\.yaml$", "", path.as_posix().lower())
    if name in recipes:
        return recipes[name]
    nearest = difflib.get_close_matches(name, recipes, n=1)
    remedy = f"Did you mean '{nearest[0]}'?" if nearest else "Check the path, or see `litlora download list` for names."
    raise OptionError(f"Can't read the recipe {config}: it is neither a file nor one of litlora's recipes. {remedy}")


def _is_url(config: str) -> bool:
    return config.startswith(("https://", "http://"))
