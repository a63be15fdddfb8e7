"""From a recipe and the caller's settings to checked options. Every way in ends here."""

import dataclasses
import difflib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import NoneType
from typing import Any, NoReturn, get_args, get_origin

import jsonargparse
import yaml

from litlora.errors import OptionError
from litlora.options import litgpt
from litlora.options.recipes import read_recipe, shown_name
from litlora.options.run import FinetuneOptions, Method, applies, own_defaults, refuse_for

PathLike = str | os.PathLike[str]

_FIELDS = {option.name: option.type for option in dataclasses.fields(FinetuneOptions)}
_GROUPS: dict[str, Any] = {name: kind for name, kind in _FIELDS.items() if dataclasses.is_dataclass(kind)}
_TYPES = {name: kind for name, kind in _FIELDS.items() if name not in _GROUPS} | {
    f"{group}.{option.name}": option.type for group, kind in _GROUPS.items() for option in dataclasses.fields(kind)
}
OPTION_NAMES = list(_TYPES)
SWITCHES = {name for name, kind in _TYPES.items() if kind is bool}
_SINGLE_VALUES = (str, os.PathLike, int, float, NoneType)
# Pairs that can't both be set. Setting the first takes the second out of the recipe, since a flag beats the recipe.
_DISPLACES = (
    ("data.val_path", "data.val_split_fraction"),
    ("data.val_split_fraction", "data.val_path"),
    ("data.chat_template", "data.prompt_style"),
    ("data.response_marker", "data.mask_prompt"),
)


class Parser(jsonargparse.ArgumentParser):
    """Raises our own error, where jsonargparse would print its whole usage and exit."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        cause = " ".join(message.split()).replace("Parser key", "Option")
        raise OptionError(f"{cause} (see --help for the options and their values).") from None


def read_value(text: str) -> Any:
    """As YAML, except that only `null` is nothing. YAML takes a marker such as `####` for a comment."""
    value = jsonargparse.get_loader("yaml")(text)
    return text if value is None and text != "null" else value


def option_parser(method: Method | None = None, **settings: Any) -> Parser:
    """With a method, only its options."""
    jsonargparse.set_loader("litlora", read_value, exceptions=(yaml.YAMLError,))
    parser = Parser(allow_abbrev=False, parser_mode="litlora", **settings)
    parser.add_class_arguments(FinetuneOptions, skip={name for name in _FIELDS if method and not applies(name, method)})
    parser.set_defaults(own_defaults(method or "lora"))
    return parser


def refuse_unknown(name: str, known: Iterable[str], where: str = "") -> NoReturn:
    names = list(known)
    in_a_group = [option for option in names if option.rpartition(".")[2] == name.rpartition(".")[2]]
    nearest = in_a_group or difflib.get_close_matches(name, names, n=1)
    remedy = f"Did you mean '{nearest[0]}'?" if nearest else "See --help for the options."
    raise OptionError(f"Unknown option '{name}'{where}. {remedy}")


def parse_options(
    checkpoint_dir: PathLike | None, config: PathLike | None, overrides: Mapping[str, Any], method: Method | None = None
) -> tuple[FinetuneOptions, object | None]:
    """Lay `overrides` over the recipe. Also returns the rows, if `data` is the data itself and not its path."""
    overrides, rows = dict(overrides), None
    if not describes_data(overrides.get("data")):
        rows, overrides["data"] = overrides["data"], {"path": None}
    if checkpoint_dir is not None:
        overrides["checkpoint_dir"] = checkpoint_dir
    recipe = {} if config is None else _flatten(read_recipe(config), f" in {shown_name(config)}")
    flags = _flatten(overrides)
    displaced = {second for first, second in _DISPLACES if flags.get(first) is not None}
    recipe = {name: value for name, value in recipe.items() if name not in displaced}
    given = litgpt.translate(_method_defaults(recipe | flags, method) | recipe, flags)
    if not isinstance(given.get("access_token"), str | None):  # The parser's error would quote it.
        raise OptionError("access_token must be a string.")
    checked = option_parser().parse_object(
        {name: value for name, value in given.items() if not _free_form(name, value)}
    )
    for name, value in given.items():
        if _free_form(name, value):
            checked[name] = value
        elif checked[name] is None and NoneType not in get_args(_TYPES[name]):
            raise OptionError(f"{name} has no value. Give it one, or leave it out for the default.")
    parsed = checked.as_dict()
    groups = {name: kind(**parsed[name]) for name, kind in _GROUPS.items()}
    return FinetuneOptions(**{name: parsed[name] for name in _FIELDS} | groups), rows


def _method_defaults(given: Mapping[str, Any], command: Method | None) -> dict[str, Any]:
    method = given.get("method") or command or "lora"
    if command and method != command:
        raise OptionError(f"The method is {method}, but the command is finetune_{command}. Change one of them.")
    for name, value in given.items():
        if value not in (None, False) and not applies(name, method):
            refuse_for(name, method)
    return own_defaults(method, given.get("random_weights") is True)


def recipe_text(options: FinetuneOptions) -> str:
    settings = {name: value for name, value in dataclasses.asdict(options).items() if applies(name, options.method)}
    del settings["access_token"]
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


def flat_settings(options: FinetuneOptions) -> dict[str, Any]:
    """What the recipe holds, by dotted name."""
    return _flatten(yaml.safe_load(recipe_text(options)))


def write_recipe(options: FinetuneOptions, path: Path) -> None:
    path.write_text(recipe_text(options), encoding="utf-8")


def _free_form(name: str, value: Any) -> bool:
    """Such values bypass the parser, which would read the string "1" in them as a number."""
    return get_origin(_TYPES[name]) is dict and isinstance(value, dict)


def describes_data(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return bool(data) and all(isinstance(item, str | os.PathLike) for item in data)
    if isinstance(data, dict):  # Columns or splits have no option's name, and no single value as a misspelt one has.
        return not data or any(f"data.{key}" in _TYPES or isinstance(v, _SINGLE_VALUES) for key, v in data.items())
    return data is None or isinstance(data, str | os.PathLike | _GROUPS["data"])


def _flatten(settings: Mapping[str, Any], where: str = "", group: str = "") -> dict[str, Any]:
    """One entry per dotted name, so that setting one key of a group keeps the recipe's others."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        name = litgpt.short_name(f"{group}{key}")
        if name in OPTION_NAMES or name in litgpt.KEYS:
            flat[name] = _plain(value)
        elif name not in _GROUPS:
            refuse_unknown(name, OPTION_NAMES, where)
        elif isinstance(value, _GROUPS[name]):
            flat |= _flatten(vars(value), where, f"{name}.")
        elif isinstance(value, Mapping | None):
            flat |= _flatten(value or {}, where, f"{name}.")
        elif name == "data":
            flat["data.path"] = _plain(value)
        elif name == "optimizer" and isinstance(value, str):
            flat["optimizer.class_path"] = value
        else:
            example = next(option for option in OPTION_NAMES if option.startswith(f"{name}."))
            raise OptionError(f"'{name}'{where} is a group of options. Set its keys, such as {example}.")
    return flat


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
