"""The flags of the commands that take a run's options."""

import os
import re
from typing import Any

import jsonargparse

from litlora.errors import OptionError
from litlora.options.parsing import OPTION_NAMES, option_parser, refuse_unknown


def parse_run_flags(command: str, summary: str, arguments: list[str], json_help: str | None) -> dict[str, Any]:
    """Only the flags that were typed, so that they beat the recipe and the defaults don't."""
    jsonargparse.set_parsing_settings(docstring_parse_attribute_docstrings=True)
    usage = f"litlora {command} [MODEL] [--config RECIPE] [--data FILE] [--OPTION VALUE ...]"
    parser = option_parser(prog=f"litlora {command}", description=summary, usage=usage)
    parser.add_argument("model", nargs="?", metavar="MODEL", help="Short for --checkpoint_dir.")
    parser.add_argument("--config", metavar="RECIPE", help="A YAML file of these options. Flags beat it.")
    known = [*OPTION_NAMES, "config", "help"]
    if json_help:
        parser.add_argument("--json", type=bool, default=False, nargs="?", const=True, help=json_help)
        known.append("json")

    arguments = _expand_data(arguments)
    for argument in arguments:
        flag = re.match(r"--(\w[\w.-]*)", argument)
        if flag and flag[1] not in known and not flag[1].startswith("data.template_kwargs."):
            refuse_unknown(flag[1], known)
    settings = parser.parse_args(arguments, defaults=False).as_dict()
    model = settings.pop("model", None)
    if model and settings.setdefault("checkpoint_dir", model) != model:
        raise OptionError(f"Two models were named: {model} and {settings['checkpoint_dir']}. Keep one.")
    return settings


def _expand_data(arguments: list[str]) -> list[str]:
    """`--data` is short for `--data.path`. A second file adds to the first, after another `--data` or from a glob."""
    expanded: list[str] = []
    name, in_files = "--data.path", False
    for argument in arguments:
        if flag := re.match(r"--data(\.path)?(?=$|=)", argument):
            argument, name, in_files = name + argument[flag.end() :], "--data.path+", True
        elif argument.startswith("-"):
            in_files = False
        elif in_files and expanded[-1] not in ("--data.path", name) and os.path.isfile(argument):  # No model is a file.
            expanded.append(name)
        expanded.append(argument)
    return expanded
