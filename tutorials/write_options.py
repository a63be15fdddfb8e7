"""Write the files that repeat what the options declare: `python tutorials/write_options.py`."""

import dataclasses
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from litlora.cli import COMMANDS
from litlora.options import foreign
from litlora.options.commands import DoctorOptions
from litlora.options.data import DataOptions
from litlora.options.help import Option, declared_options, option_classes, takes_a_path
from litlora.options.objective import ObjectiveOptions
from litlora.options.parser import describe_values, positionals
from litlora.options.run import FinetuneOptions

PAGE, FROM_TRL = Path(__file__).with_name("options.md"), Path(__file__).with_name("from-trl.md")
MODULE = Path(__file__).parents[1] / "litlora" / "options" / "keywords.py"
_OPENING = """# Options

Each option is a flag (`--train.epochs 2`), and a Python argument of the command's function (`train={"epochs": 2}`). A
run's options are also the keys of a recipe. `litlora COMMAND --help all` prints the same text.
`python tutorials/write_options.py` writes this page from the code.

- A flag that takes a list may be repeated, or given one: `--data.prompt_field '[title, body]'`. Of any other flag the
  last counts, except that a second recipe, prompt or data field is refused.
- A flag that takes `true` means that when it stands alone. `null` unsets an option, except in prompts and stop texts.
- A key that a recipe sets twice is refused.
- From Python, NumPy's numbers and `pathlib` paths work wherever Python's numbers and strings do.
"""
_MODULE_OPENING = '''"""Each command's options as `TypedDict`s, from which editors complete its keyword arguments.

`python tutorials/write_options.py` writes this file from the dataclasses, since a type checker can't derive it.
"""

from collections.abc import Callable, Iterable
from typing import Any, Literal, TypedDict

from litlora.options.objective import HasLoss
from litlora.options.parser import PathLike
'''


def page() -> str:
    """Options that several commands share are listed once."""
    users: dict[tuple[type, str], list[str]] = {}
    for name, command in COMMANDS.items():
        for table in option_classes(command.options):
            users.setdefault(table, []).append(name)
    sections = [
        _OPENING,
        "| Command | Job |\n|---|---|\n" + "".join(f"| `{name}` | {c.summary} |\n" for name, c in COMMANDS.items()),
    ]
    for (kind, group), names in users.items():
        commands = ", ".join(f"`{name}`" for name in names)
        if not (rows := "".join(map(_row, declared_options(kind, group)))):
            continue
        if not group and kind is FinetuneOptions:
            rows += "".join(
                f"| `json` | `false` | `true`, `false` | Of `{name}`: {command.json_help} |\n"
                for name, command in COMMANDS.items()
                if command.json_help
            )
        title = (
            f"`{group}*`"
            if group and "finetune_lora" in names
            else inspect.getdoc(kind).partition("\n")[0].removesuffix(".")
        )
        sections.append(
            f"## {title}\n\nFor {commands}.\n\n| Option | Default | Values | Meaning |\n|---|---|---|---|\n{rows}"
        )
    return "\n".join(sections)


def _row(option: Option) -> str:
    default = f"`{option.shown_default}`" if option.shown_default else "unset"
    default = "positional" if option.default is dataclasses.MISSING else default
    meaning = option.text.replace("|", "\\|")
    return f"| `{option.name}` | {default} | {describe_values(option.type)} | {meaning} |\n"


def from_trl() -> str:
    """The page as it is, with its table of settings written anew."""
    heading = "| Their setting | In litlora |\n|---|---|\n"
    rows = "".join(f"| `{'`, `'.join(row.theirs.split())}` | {row.advice} |\n" for row in foreign.TRAINING)
    return re.sub(rf"{re.escape(heading)}(\|.*\n)*", lambda _: heading + rows, FROM_TRL.read_text(encoding="utf-8"))


def module() -> str:
    owners = [owner for command in COMMANDS.values() for owner, _ in option_classes(command.options)]
    written: dict[type, str] = {}

    def add(kind: type) -> str:
        name = kind.__name__.replace("Options", "Keywords")
        if kind not in written:
            bases = [add(base) for base in kind.__bases__ if dataclasses.is_dataclass(base)] or ["TypedDict"]
            named = [*positionals(kind), *["json"] * (kind is DoctorOptions)]  # In the function's own signature
            own = {key: value for key, value in inspect.get_annotations(kind).items() if key not in named}
            lines = [f"    {key}: {add_option(key, value)}" for key, value in own.items()]
            written[kind] = "\n".join([f"class {name}({', '.join(bases)}, total=False):", *(lines or ["    pass"])])
        return name

    def add_option(name: str, kind: Any) -> str:
        if not dataclasses.is_dataclass(kind):
            spelt = _spelt(kind, "PathLike" if takes_a_path(name) else "str")
            if name == "rewards":
                return "Iterable[str | Callable[..., Any]] | None"
            return spelt.replace("list[PathLike]", "Iterable[Any]") if name in ("path", "val_path") else spelt
        return (
            add(kind)
            + " | PathLike | Iterable[Any]" * (kind is DataOptions)
            + " | str | HasLoss" * (kind is ObjectiveOptions)
        )

    for owner in owners:
        add(owner)
    formatter = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(MODULE)]
    text = "\n\n".join([_MODULE_OPENING, *written.values()])
    return subprocess.run(formatter, input=text, capture_output=True, text=True, check=True).stdout


def _spelt(kind: Any, text: str) -> str:
    """`text` stands for `str`."""
    origin, members = get_origin(kind), get_args(kind)
    if origin is Literal:
        return f"Literal{json.dumps(members)}"
    if origin in (Union, UnionType):
        return " | ".join(_spelt(member, text) for member in members)
    if origin is not None:
        return f"{origin.__name__}[{', '.join(_spelt(member, text) for member in members)}]"
    return {str: text, NoneType: "None", Any: "Any"}.get(kind) or kind.__name__


FILES = {PAGE: page, FROM_TRL: from_trl, MODULE: module}

if __name__ == "__main__":
    for path, text in FILES.items():
        path.write_text(text(), encoding="utf-8")
