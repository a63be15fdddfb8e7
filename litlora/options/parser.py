"""From flags, a recipe and Python arguments to a command's dataclass of options. All are checked here.

A field that is a dataclass is a group: `--group.key` as a flag, and a mapping in a recipe or in Python.
"""

import dataclasses
import difflib
import json
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn, TypeVar, Union, get_args, get_origin

import jsonargparse
import yaml

from litlora.errors import OptionError
from litlora.options import litgpt
from litlora.options.data import ROW_OPTIONS, DataOptions, SplitRows
from litlora.options.foreign import refuse_foreign
from litlora.options.objective import HasLoss, take_code
from litlora.options.recipes import may_be_foreign, read_recipe, shown_name
from litlora.options.run import FinetuneOptions, Method, adamw_defaults, applies, method_defaults, refuse_for

Options = TypeVar("Options")
PathLike = str | os.PathLike[str]

_FLAG = re.compile(r"--(\w[\w.-]*)(\+?)(?:=(.*))?", re.DOTALL)
_SHORT_FOR = {
    "data": "data.path",
    "objective": "objective.name",
    **litgpt.SHORT_FOR,
}  # A group that is given a single value
_BOOLEAN_WORDS = ("true", "false", "yes", "no", "on", "off", "0", "1", "auto")
_FREE_TEXT = ("prompt", "sys_prompt", "stop")  # In these, `null` is a word.
_BRACKETED_WORD = re.compile(r"\[[^,\"']+\]")  # As a stop text or a token, `[END]` is not a list.
# A later flag overrides an earlier one, but here the user may mean both, and the first would be lost.
_ONLY_ONCE = re.compile(r"config|prompt|prompt_file|messages|tools|data\.\w+_field")
_REMOVED = {"ollama_base": "Ollama no longer takes adapters. `litlora merge_lora` writes a model for it."}
_WORDS = {str: "text", int: "integer", float: "number", bool: "`true`, `false`", dict: "mapping", Any: "value"}
_LISTS = {"labels": "texts in quotes, such as ['0', 'yes']", "weights": "numbers, such as '[3, 1]'"}
_LISTS |= {"rewards": "built-in names, FILE.py:NAME or functions", "reward_weights": _LISTS["weights"]}
# Pairs that can't both be set. Setting the first takes the second out of the recipe, since a flag overrides it.
_EXCLUDES = (
    ("data.val_path", "data.val_split_fraction"),
    ("data.val_split_fraction", "data.val_path"),
    ("data.chat_template", "data.prompt_style"),
    ("data.response_marker", "data.mask_prompt"),
    ("train.lr_warmup_steps", "train.lr_warmup_fraction"),
    ("train.lr_warmup_fraction", "train.lr_warmup_steps"),
)


def option_types(kind: Any) -> dict[str, Any]:
    """By dotted name."""
    types: dict[str, Any] = {}
    for option in dataclasses.fields(kind):
        if dataclasses.is_dataclass(option.type):
            types |= {f"{option.name}.{name}": member for name, member in option_types(option.type).items()}
        else:
            types[option.name] = option.type
    return types


def positionals(kind: Any) -> list[str]:
    """The fields without a default, or else the model."""
    return _required(kind) or [name for name in option_types(kind) if name == "checkpoint_dir"]


def describe_values(kind: Any) -> str:
    origin, members = get_origin(kind), get_args(kind)
    if origin is Literal:
        return ", ".join(f"`{member}`" for member in members)
    if origin in (Union, UnionType):
        return ", ".join(describe_values(member) for member in members if member is not NoneType)
    return "list" if origin in (list, tuple) else _WORDS[origin or kind]


def parse_flags(kind: Any, arguments: list[str], extra: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Only the flags that were typed, as keyword arguments, so that they override a recipe and the defaults don't.

    Args:
        extra: The types of flags that the command takes beside the fields of `kind`.
    """
    types = option_types(kind) | dict(extra or {})
    types |= {theirs: types[ours] for theirs, ours in litgpt.ALIASES.get(kind, {}).items()}
    unchecked = litgpt.KEYS | litgpt.WIDER_KEYS if kind is FinetuneOptions else frozenset()
    named = [flag[1] for flag in map(_FLAG.fullmatch, arguments) if flag]
    refuse_foreign(named, {*types, *_groups(kind)}, kind is FinetuneOptions)
    flags: dict[str, Any] = {}
    words: list[str] = []
    places, remaining, files = positionals(kind), list(reversed(arguments)), None
    while remaining:
        argument = remaining.pop()
        has_all_positionals = len(words) + len(flags.keys() & places) >= len(places)
        if not (flag := _FLAG.fullmatch(argument)):
            # The shell expands a glob into several words. No model is a file.
            if files and (has_all_positionals or os.path.isfile(argument)):
                flags[files] = [*_listed(flags[files]), argument]
            elif argument.startswith("-"):
                _refuse_unknown(argument.lstrip("-").partition("=")[0], types)
            else:
                words.append(argument)
            continue
        name, adds, text = litgpt.short_name(flag[1]), flag[2], flag[3]
        if text is None:
            text = _take_value(name, types.get(name), remaining, has_all_positionals)
        if name in _groups(kind) and isinstance(keys := _read_yaml(text), dict):
            flags |= flatten(kind, {name: keys})
            continue
        name = _SHORT_FOR.get(name, name) if name in _groups(kind) else name
        if name in unchecked:  # LitGPT's values are checked once they are translated.
            flags[name] = _read_yaml(text)
        else:
            _set_flag(flags, name, text, types, bool(adds))
        files = name if name in ROW_OPTIONS else None
    return _nested(flags | _place_words(words, places, flags, _required(kind)))


def flatten(kind: Any, settings: Mapping[str, Any], recipe: str = "") -> dict[str, Any]:
    """One entry per dotted name, so that setting one key of a group keeps the recipe's others. Rows stay as they are.

    Args:
        recipe: Its name, if the settings are a recipe's.
    """
    types, groups, where = option_types(kind), _groups(kind), f" in {recipe}" if recipe else ""
    known = types.keys() | litgpt.KEYS if kind is FinetuneOptions else types.keys()
    refuse_foreign(map(str, settings), {*known, *groups}, kind is FinetuneOptions, where)
    flat: dict[str, Any] = {}

    def add(name: str, value: Any) -> None:
        name = litgpt.short_name(name)
        if name in known:
            if recipe and name in flat:
                raise OptionError(f"The key '{name}' is set twice{where}. Keep one.")
            flat[name] = value if name in ROW_OPTIONS and _is_rows(value) else _plain(value)
        elif name not in groups:
            _refuse_unknown(name, types, where)
        elif isinstance(value, groups[name] | Mapping | None) and not (name == "data" and _is_columns(value)):
            for key, item in (group_values(value) if isinstance(value, groups[name]) else value or {}).items():
                add(f"{name}.{key}", item)
        elif _SHORT_FOR.get(name) in known and (name == "data" or isinstance(value, str | HasLoss)):
            add(_SHORT_FOR[name], value)
        else:
            example = next(option for option in types if option.startswith(f"{name}."))
            raise OptionError(f"'{name}'{where} is a group of options. Set its keys, such as {example}.")

    for name, value in settings.items():
        add(str(name), value)
    return flat


def take_rows(flat: dict[str, Any]) -> object | None:
    """Take out the rows that stand in place of a path. `rows_by_option` tells what the result holds."""
    rows = {name: flat[name] for name in ROW_OPTIONS if _is_rows(flat.get(name))}
    flat |= dict.fromkeys(rows)
    return SplitRows(*map(rows.get, ROW_OPTIONS)) if "data.val_path" in rows else rows.get("data.path")


def check_options(kind: type[Options], given: Mapping[str, Any]) -> Options:
    """The dataclass, from a caller's arguments. Flags and recipes come here too, so all get the same checks."""
    flat, types, groups = flatten(kind, litgpt.resolve_aliases(kind, given)), option_types(kind), _groups(kind)
    _require_given(_required(kind), flat)
    nested = _nested({name: _checked(name, types[name], value) for name, value in flat.items()})
    return kind(**{name: groups[name](**value) if name in groups else value for name, value in nested.items()})


def parse_options(
    checkpoint_dir: PathLike | None, config: PathLike | None, overrides: Mapping[str, Any], method: Method | None = None
) -> tuple[FinetuneOptions, object | None]:
    """A run's options: `overrides` laid over the recipe. Also returns the rows that were given in place of paths."""
    recipe = {} if config is None else flatten(FinetuneOptions, read_recipe(config), shown_name(config))
    model = {} if checkpoint_dir is None else {"checkpoint_dir": checkpoint_dir}
    flags = flatten(FinetuneOptions, {**overrides, **model})
    excluded = {second for first, second in _EXCLUDES if flags.get(first) is not None}
    recipe = {name: value for name, value in recipe.items() if name not in excluded}
    rows, code = take_rows(flags), take_code(flags)
    if flags.get("objective.name") not in (None, recipe.get("objective.name")) and "objective.name" in recipe:
        recipe = {name: value for name, value in recipe.items() if not name.startswith("objective.")}
    if isinstance(reward := recipe.get("objective.rewards"), str):
        recipe["objective.rewards"] = [reward]
    if config is not None and "objective.rewards" not in flags and may_be_foreign(config):
        code = dataclasses.replace(code, foreign_recipe=shown_name(config))
    given = litgpt.translate(_checked_method_defaults(recipe | flags, method) | recipe, flags)
    options = check_options(FinetuneOptions, given)
    if isinstance(rows, SplitRows):
        options.data.refuse_split_fraction()
    return dataclasses.replace(options, objective=options.objective.changed(code)), rows


def group_values(group: Any) -> dict[str, Any]:
    return {option.name: getattr(group, option.name) for option in dataclasses.fields(group)}


def recipe_text(options: FinetuneOptions) -> str:
    settings = {name: value for name, value in dataclasses.asdict(options).items() if applies(name, options.method)}
    del settings["access_token"]
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


def flat_settings(options: FinetuneOptions) -> dict[str, Any]:
    """What the recipe holds, by dotted name."""
    return flatten(FinetuneOptions, yaml.safe_load(recipe_text(options)))


def write_recipe(options: FinetuneOptions, path: Path) -> None:
    path.write_text(recipe_text(options), encoding="utf-8")


def command_line(options: FinetuneOptions) -> str:
    """For a POSIX shell: the command that gives these options, without the token and without the defaults."""
    defaults = flat_settings(FinetuneOptions(options.checkpoint_dir, method=options.method))
    defaults |= method_defaults(options.method, options.random_weights)
    lines = [shlex.join(["litlora", f"finetune_{options.method}", options.checkpoint_dir])]
    for name, value in flat_settings(options).items():
        if value != defaults[name]:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            lines.append(f"--{name}={shlex.quote(text)}")
    return " \\\n  ".join(lines)


def _take_value(name: str, kind: Any, remaining: list[str], has_all_positionals: bool) -> str:
    """A boolean flag needs no value, so a word after it may be a positional argument, if one is still missing."""
    following = remaining[-1] if remaining and not _FLAG.fullmatch(remaining[-1]) else None
    if name == "resume" and following and following.lower() not in _BOOLEAN_WORDS and os.path.isdir(following):
        raise OptionError(f"--resume takes true or false, not {following}. Name the run's folder with --out_dir.")
    if bool in _members(kind) and (
        following is None or not (has_all_positionals or following.lower() in _BOOLEAN_WORDS)
    ):
        return "true"
    if following is None:
        if kind is None and name not in _SHORT_FOR and name not in litgpt.KEYS:
            return ""  # It is about to be refused as unknown.
        raise OptionError(f"--{name} has no value. Give it one, or leave it out for the default.")
    return remaining.pop()


def _set_flag(flags: dict[str, Any], name: str, text: str, types: Mapping[str, Any], adds: bool) -> None:
    mapping, _, key = name.rpartition(".")
    if get_origin(types.get(mapping)) is dict:
        flags[mapping] = flags.get(mapping, {}) | {key: _read_yaml(text)}
        return
    if name not in types:
        _refuse_unknown(name, types)
    allowed, earlier = _members(types[name]), flags.get(name)
    if list[str] in allowed and (text != "null" or name in _FREE_TEXT):
        value = _read_texts(name, text)
        flags[name] = _listed(earlier) + _listed(value) if earlier or adds or str not in allowed else value
        return
    value = _checked(name, types[name], text)
    if adds or (name in flags and _ONLY_ONCE.fullmatch(name) and value != earlier):
        raise OptionError(f"--{name} takes one value, and can't be given twice. Keep one.")
    flags[name] = earlier | value if isinstance(earlier, dict) else value


def _read_texts(name: str, text: str) -> str | list[str]:
    if not text.startswith("[") or (name in ("stop", "new_tokens") and _BRACKETED_WORD.fullmatch(text)):
        return text
    try:
        items = yaml.load(text, yaml.BaseLoader)  # It leaves `1` and `no` as text.
    except (yaml.YAMLError, RecursionError):
        return text
    return items if isinstance(items, list) and all(isinstance(item, str) for item in items) else text


def _listed(value: str | list[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else value or []


def _place_words(words: list[str], places: list[str], flags: Mapping[str, Any], required: list[str]) -> dict[str, str]:
    if len(words) > len(places):  # The word is not quoted, as it may be a token that lost its flag.
        raise OptionError(
            f"There are {len(words)} arguments without a flag, but the command takes only {' and '.join(places)}. "
            "Put quotes round a value that has spaces, and repeat a flag to give it several values."
        )
    placed = dict(zip(places, words, strict=False))
    for name, word in placed.items():
        if flags.get(name, word) != word:
            raise OptionError(f"Two models were named: {word} and {flags[name]}. Keep one.")
    _require_given(required, {**flags, **placed})
    return placed


def _nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for name, value in flat.items():
        group, dot, key = name.partition(".")
        nested[group] = nested.get(group, {}) | {key: value} if dot else value
    return nested


def _is_rows(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return not (value and all(isinstance(item, str | os.PathLike) for item in value))
    return not _is_scalar(value)


def _is_columns(data: Any) -> bool:
    """Whether a mapping holds columns or splits: no key is an option, and no value is a scalar (a misspelt option)."""
    if not (isinstance(data, Mapping) and data):
        return False
    names = {"data", *(f"data.{name}" for name in option_types(DataOptions))}
    return not any(litgpt.short_name(f"data.{key}") in names or _is_scalar(item) for key, item in data.items())


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | os.PathLike | int | float | None) or getattr(value, "shape", None) == ()


def _plain(value: Any) -> Any:
    """Paths and NumPy's values as Python's own."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if not hasattr(value, "tolist"):
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    if getattr(getattr(value, "dtype", None), "kind", None) != "f":
        return value.tolist()
    # By its shortest spelling, a float32 of 1e-4 stays 1e-4.
    return [_plain(item) for item in value] if value.shape else float(str(value))


def _checked(name: str, kind: Any, value: Any) -> Any:
    allowed = _members(kind)
    if isinstance(value, str) and (str not in allowed or (value == "null" and name not in _FREE_TEXT)):
        value = value if _fits(value, kind) and value != "null" else _read_yaml(value)
    if value is None and NoneType not in allowed:
        raise OptionError(f"{name} has no value. Give it one, or leave it out for the default.")
    if isinstance(value, float) and value.is_integer() and int in allowed:  # A row of a DataFrame holds ints as floats.
        value = int(value)
    if _fits(value, kind):  # jsonargparse would read the text "1" inside a list or mapping as a number.
        return value
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_argument("--value", type=kind)
    try:
        return parser.parse_object({"value": value})["value"]
    except jsonargparse.ArgumentError:
        if name.endswith("token"):
            raise OptionError(f"{name} must be a string.") from None
        shown = " ".join(f"{value!r:.80}".split())
        if example := _LISTS.get(name.rpartition(".")[2]):
            raise OptionError(f"{name} takes a list of {example}. Replace {shown} with one.") from None
        raise OptionError(f"{name} takes one of: {describe_values(kind)}. Replace {shown} with such a value.") from None


def _fits(value: Any, kind: Any) -> bool:
    origin, members = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return any(_fits(value, member) for member in members)
    if origin is list:
        return isinstance(value, list) and all(_fits(item, members[0]) for item in value)
    if origin is Literal:
        return isinstance(value, str) and value in members
    return isinstance(value, str) if kind is str else type(value) is (origin or kind)


def _read_yaml(text: str) -> Any:
    """Only `null` is nothing. YAML takes a marker such as `####` for a comment."""
    try:
        value = jsonargparse.get_loader("yaml")(text)  # Unlike PyYAML's own, it reads 1e-4 as a number.
    except (yaml.YAMLError, ValueError, RecursionError):
        return text
    return text if value is None and text != "null" else value


def _members(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def _groups(kind: Any) -> dict[str, Any]:
    return {option.name: option.type for option in dataclasses.fields(kind) if dataclasses.is_dataclass(option.type)}


def _required(kind: Any) -> list[str]:
    missing = dataclasses.MISSING
    return [o.name for o in dataclasses.fields(kind) if o.default is missing and o.default_factory is missing]


def _require_given(names: list[str], given: Mapping[str, Any]) -> None:
    for name in names:
        if given.get(name) in (None, ""):
            raise OptionError(f"No {name} was given. See --help for what it is.")


def _refuse_unknown(name: str, known: Iterable[str], where: str = "") -> NoReturn:
    names, key = list(known), name.rpartition(".")[2].replace("-", "_")
    in_a_group = [option for option in names if option.rpartition(".")[2] == key]
    if not in_a_group:  # As in `train.learning_rate`
        refuse_foreign([key], names, "lora_r" in names, where)
    nearest = in_a_group or difflib.get_close_matches(name, names, n=1)
    remedy = f"Did you mean '{nearest[0]}'?" if nearest else "See --help for the options."
    raise OptionError(f"Unknown option '{name}'{where}. {_REMOVED.get(name, remedy)}")


def _checked_method_defaults(given: Mapping[str, Any], command: Method | None) -> dict[str, Any]:
    method = given.get("method") or command or "lora"
    if command and method != command:
        raise OptionError(f"The method is {method}, but the command is finetune_{command}. Change one of them.")
    for name, value in given.items():
        if value not in (None, False) and not applies(name, method):
            refuse_for(name, method)
    return adamw_defaults(given) | method_defaults(method, given.get("random_weights") is True)
