"""A command's `--help`, made from the docstring under each field of its options."""

import ast
import dataclasses
import inspect
import json
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

from litlora.output import terminal_width

_TEXT_COLUMN = 32
_PLACEHOLDERS = {str: "TEXT", int: "INT", float: "NUMBER", bool: "true|false", dict: "JSON", list: "LIST"}
_SHORT = {"data.path": "--data", "objective.name": "--objective"}
_TAKES_A_PATH = re.compile(r"path|_dir|_file|config|chat_template|initial_adapter|base_model")


class Option(NamedTuple):
    name: str  # With its group, as in `train.epochs`
    type: Any
    default: Any  # `dataclasses.MISSING` if the option is required
    text: str

    @property
    def shown_default(self) -> str | None:
        """As it would be typed. None if there is no such value."""
        if self.default in (dataclasses.MISSING, None, "", {}):
            return None
        return self.default if isinstance(self.default, str) else json.dumps(self.default)


def option_classes(kind: type, group: str = "") -> Iterator[tuple[type, str]]:
    """The dataclasses that declare a command's options (its bases, itself and its groups), each with its prefix."""
    yield from ((owner, group) for owner in reversed(kind.__mro__) if dataclasses.is_dataclass(owner))
    for field in dataclasses.fields(kind):
        if isinstance(field.type, type) and dataclasses.is_dataclass(field.type):
            yield from option_classes(field.type, f"{group}{field.name}.")


def declared_options(kind: type, group: str = "") -> Iterator[Option]:
    """Those in the body of one dataclass. Python drops a field's docstring, so it is read from the source."""
    fields = {field.name: field for field in dataclasses.fields(kind)}
    definition: Any = ast.parse(inspect.getsource(kind)).body[0]
    for statement, following in pairwise([*definition.body, None]):
        if not isinstance(statement, ast.AnnAssign):
            continue
        field = fields[ast.unparse(statement.target)]
        if dataclasses.is_dataclass(field.type):
            continue
        if not isinstance(following, ast.Expr):
            raise ValueError(f"{kind.__name__}.{field.name} has no docstring under it.")
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        yield Option(group + field.name, field.type, default, " ".join(ast.literal_eval(following.value).split()))


def format_options(options: Sequence[Option], positionals: Mapping[str, str]) -> str:
    """`positionals` gives the usage line's word for each option that needs no flag."""
    lines, indent = [], " " * _TEXT_COLUMN
    for option in options:
        short = positionals.get(option.name) or _SHORT.get(option.name)
        flag = "  " + f"{short}, " * bool(short) + f"--{option.name} {_placeholder(option.name, option.type)}"
        text = option.text + (f" Default:\0{option.shown_default}." if option.shown_default else "")
        first, *rest = fill(text, indent).replace("\0", " ").split("\n")
        fits_beside = len(flag) + 2 <= _TEXT_COLUMN
        lines += [flag + first[len(flag) :], *rest] if fits_beside else [flag, first, *rest]
    return "\n".join(lines)


def fill(text: str, indent: str = "") -> str:
    width = max(terminal_width(), 2 * _TEXT_COLUMN)
    return textwrap.fill(
        text, width, initial_indent=indent, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def takes_a_path(name: str) -> bool:
    return bool(_TAKES_A_PATH.search(name)) and not name.endswith("_id")


def _placeholder(name: str, kind: Any) -> str:
    origin, members = get_origin(kind), get_args(kind)
    if origin is Literal:
        return "|".join(members)
    if origin in (Union, UnionType):
        # An option that takes a text or a list is repeated for a list, so the text is all that has to be shown.
        shown = [str] if str in members else [member for member in members if member is not NoneType]
        return "|".join(_placeholder(name, member) for member in shown)
    if kind is str and takes_a_path(name):
        return "PATH"
    return _PLACEHOLDERS[list if origin is tuple else origin or kind]
