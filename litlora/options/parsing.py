"""From a recipe and the caller's settings to checked options. Every way in ends here."""

import dataclasses
import difflib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import jsonargparse
import yaml

from litlora.errors import OptionError
from litlora.options.run import FinetuneOptions

PathLike = str | os.PathLike[str]

_FIELDS = {option.name: option.type for option in dataclasses.fields(FinetuneOptions)}
_GROUPS: dict[str, Any] = {name: kind for name, kind in _FIELDS.items() if dataclasses.is_dataclass(kind)}
OPTION_NAMES = [
    *(name for name in _FIELDS if name not in _GROUPS),
    *(f"{group}.{option.name}" for group, kind in _GROUPS.items() for option in dataclasses.fields(kind)),
]
_MAX_RECIPE_BYTES = 2**20


class Parser(jsonargparse.ArgumentParser):
    """Raises our own error, where jsonargparse would print its whole usage and exit."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise OptionError(_one_paragraph(message)) from None


def _one_paragraph(message: str) -> str:
    # jsonargparse explains a union type once per member, between the key and the value that it got.
    lines = [line.strip() for line in message.splitlines()]
    if "Errors:" in lines:
        lines = lines[: lines.index("Errors:")] + [line for line in lines if line.startswith("Given value:")]
    return " ".join(lines) + " (See --help for the values that each option takes.)"


def option_parser(**settings: Any) -> Parser:
    parser = Parser(allow_abbrev=False, **settings)
    parser.add_class_arguments(FinetuneOptions)
    return parser


def refuse_unknown(name: str, known: Iterable[str], where: str = "") -> NoReturn:
    names = list(known)
    in_a_group = [option for option in names if option.rpartition(".")[2] == name.rpartition(".")[2]]
    nearest = in_a_group or difflib.get_close_matches(name, names, n=1)
    remedy = f"Did you mean '{nearest[0]}'?" if nearest else "See --help for the options."
    raise OptionError(f"Unknown option '{name}'{where}. {remedy}")


def parse_options(
    checkpoint_dir: PathLike | None, config: PathLike | None, overrides: Mapping[str, Any]
) -> tuple[FinetuneOptions, object | None]:
    """Lay `overrides` over the recipe. Also returns the rows, if `data` is the data itself and not its path."""
    overrides, rows = dict(overrides), None
    if not _describes_data(overrides.get("data")):
        rows, overrides["data"] = overrides["data"], {"path": None}
    if checkpoint_dir is not None:
        overrides["checkpoint_dir"] = checkpoint_dir
    recipe = {} if config is None else _flatten(_read_recipe(Path(config)), f" in {config}")
    parsed = option_parser().parse_object(recipe | _flatten(overrides)).as_dict()
    groups = {name: kind(**parsed[name]) for name, kind in _GROUPS.items()}
    return FinetuneOptions(**{name: parsed[name] for name in _FIELDS} | groups), rows


def write_recipe(options: FinetuneOptions, path: Path) -> None:
    settings = dataclasses.asdict(options)
    del settings["access_token"]
    path.write_text(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), encoding="utf-8")


def _describes_data(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return bool(data) and all(isinstance(item, str | os.PathLike) for item in data)
    return data is None or isinstance(data, str | os.PathLike | dict | _GROUPS["data"])


def _read_recipe(path: Path) -> Mapping[str, Any]:
    try:
        if path.stat().st_size > _MAX_RECIPE_BYTES:
            raise OptionError(f"The recipe {path} is over 1 MiB. Is it a data file? Pass that with --data.")
        recipe = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise OptionError(f"Can't read the recipe {path}: {error.strerror}. Check the path.") from None
    except yaml.MarkedYAMLError as error:  # Its own text quotes the line, which may hold a token.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise OptionError(f"{path}:{line} is not valid YAML: {error.problem}. Mend that line.") from None
    except (yaml.YAMLError, RecursionError):
        raise OptionError(f"{path} is not a YAML recipe. Save it as UTF-8 text of `option: value` lines.") from None
    if not isinstance(recipe, dict | None):
        raise OptionError(f"{path} is not a recipe. It should hold `option: value` lines.")
    return recipe or {}


def _flatten(settings: Mapping[str, Any], where: str = "", group: str = "") -> dict[str, Any]:
    """One entry per dotted name, so that setting one key of a group keeps the recipe's others."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        name = f"{group}{key}"
        if name in OPTION_NAMES:
            flat[name] = _plain(value)
        elif name not in _GROUPS:
            refuse_unknown(name, OPTION_NAMES, where)
        elif isinstance(value, _GROUPS[name]):
            flat |= _flatten(vars(value), where, f"{name}.")
        elif isinstance(value, Mapping | None):
            flat |= _flatten(value or {}, where, f"{name}.")
        elif name == "data":
            flat["data.path"] = _plain(value)
        else:
            example = next(option for option in OPTION_NAMES if option.startswith(f"{name}."))
            raise OptionError(f"'{name}'{where} is a group of options. Set its keys, such as {example}.")
    return flat


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
