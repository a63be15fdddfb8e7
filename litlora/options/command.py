"""Flags and Python arguments of a command that has its own dataclass of options.

Fields without a default are positional. A field that is a dataclass is a group: `--group.key`, or a dict in Python.
`--group` is short for `--group.path`, and a flag that takes a list of texts may be repeated.
"""

import dataclasses
import numbers
import os
import re
from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin

import jsonargparse

from litlora.errors import OptionError
from litlora.options.parsing import Parser, refuse_unknown

Options = TypeVar("Options")
_FLAG = re.compile(r"--(\w[\w.-]*)(\+?)(?:=(.*))?", re.DOTALL)


def parse_flags(kind: type, command: str, summary: str, arguments: list[str]) -> dict[str, Any]:
    """The typed flags, as keyword arguments for the command's function."""
    jsonargparse.set_parsing_settings(docstring_parse_attribute_docstrings=True)
    usage = " ".join(["litlora", command, *(name.upper() for name in _required(kind)), "[--OPTION VALUE ...]"])
    parser = Parser(allow_abbrev=False, prog=f"litlora {command}", description=summary, usage=usage)
    parser.add_class_arguments(kind, as_positional=True)
    types = _types(kind)
    texts: dict[str, list[str]] = {}
    rest: list[str] = []
    waiting = list(reversed(arguments))
    while waiting:
        argument = waiting.pop()
        if not (flag := _FLAG.fullmatch(argument)) or flag[1] == "help":
            rest.append(argument)
            continue
        name, adds, value = flag.groups()
        name = f"{name}.path" if f"{name}.path" in types else name
        if name not in types and get_origin(types.get(name.rpartition(".")[0])) is not dict:
            refuse_unknown(name, types)
        if name in _required(kind):
            raise OptionError(f"{name} takes no flag. Write it straight after the command: {usage}")
        allowed = _members(types.get(name))
        if value is None and allowed == (bool,) and not (waiting and waiting[-1].lower() in ("true", "false")):
            value = "true"
        elif value is None and waiting and not _FLAG.fullmatch(waiting[-1]):
            value = waiting.pop()
        if value is None:
            raise OptionError(f"--{name} has no value. Give it one, or leave it out for the default.")
        if list[str] in allowed and not value.startswith("["):
            texts.setdefault(name, []).append(value)
        elif str in allowed and not adds and all(_is_text_or_rows(member) for member in allowed):
            texts[name] = [value]  # The parser would read "null" as nothing, and "#1" as a comment.
        else:
            rest.append(f"--{name}{adds}={value}")
    parsed = parser.parse_args(rest, defaults=False)
    for name, values in texts.items():
        values += parsed.get(name) if isinstance(parsed.get(name), list) else []
        parsed[name] = values[0] if len(values) == 1 and str in _members(types[name]) else values
    return parsed.as_dict()


def check_options(kind: type[Options], given: Mapping[str, Any]) -> Options:
    """The dataclass, from a caller's arguments. Flags come here too, so both get the same checks."""
    return _build(kind, given, "")


def _build(kind: Any, given: Mapping[str, Any], group: str) -> Any:
    types = {option.name: option.type for option in dataclasses.fields(kind)}
    for name in given.keys() - types.keys():
        refuse_unknown(f"{group}{name}", [f"{group}{known}" for known in _types(kind)])
    for name in _required(kind):
        if given.get(name) in (None, ""):
            raise OptionError(f"No {name} was given. See --help for what it is.")
    return kind(**{name: _checked(f"{group}{name}", types[name], value) for name, value in given.items()})


def _checked(name: str, kind: Any, value: Any) -> Any:
    if dataclasses.is_dataclass(kind):
        if not isinstance(value, Mapping | kind):
            raise OptionError(f"'{name}' is a group of options. Give a dict of {', '.join(_types(kind))}.")
        return _build(kind, value, f"{name}.") if isinstance(value, Mapping) else value
    value, allowed = _plain(value), _members(kind)
    if value is None and NoneType not in allowed:
        raise OptionError(f"{name} has no value. Give it one, or leave it out for the default.")
    # Text and free-form values bypass the parser, which would read the string "1" in them as a number.
    if value is None or any(_fits(value, member) for member in allowed):
        return value
    if name.endswith("token"):  # The parser's error would quote it.
        raise OptionError(f"{name} must be a string.")
    parser = Parser()
    parser.add_argument(f"--{name}", type=kind)
    return parser.parse_object({name: value})[name]


def _fits(value: Any, kind: Any) -> bool:
    if get_origin(kind) is list:
        return isinstance(value, list) and all(_fits(item, get_args(kind)[0]) for item in value)
    return isinstance(value, dict) if get_origin(kind) is dict else kind is str and isinstance(value, str)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, numbers.Real) and hasattr(value, "item"):  # One of NumPy's
        return value.item()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _is_text_or_rows(kind: Any) -> bool:
    """Rows, such as messages, can only be given from Python."""
    return kind in (str, NoneType) or (get_origin(kind) is list and get_origin(get_args(kind)[0]) is dict)


def _members(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def _required(kind: Any) -> list[str]:
    missing = dataclasses.MISSING
    return [o.name for o in dataclasses.fields(kind) if o.default is missing and o.default_factory is missing]


def _types(kind: Any) -> dict[str, Any]:
    """By dotted name."""
    types: dict[str, Any] = {}
    for option in dataclasses.fields(kind):
        if dataclasses.is_dataclass(option.type):
            types |= {f"{option.name}.{name}": member for name, member in _types(option.type).items()}
        else:
            types[option.name] = option.type
    return types
