"""The `litlora` command: flags in, one of the package's public functions called, errors out without a traceback."""

import argparse
import re
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import jsonargparse

import litlora
from litlora.errors import InputError, LitLoRAError, OptionError
from litlora.options.parsing import OPTION_NAMES, option_parser, refuse_unknown

COMMANDS = {
    "finetune_lora": "Train LoRA adapters on one device or several.",
    "inspect_data": "Show what a run with the same flags would train on.",
}
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    command = _command_parser().parse_args(arguments[:1]).command
    try:
        settings = _parse_flags(command, arguments[1:])
        getattr(litlora, command)(**settings)
    except LitLoRAError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return _INTERRUPTED
    return 0


def _command_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="litlora", description=litlora.__doc__)
    parser.add_argument("--version", action="version", version=version("litlora"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser


def _parse_flags(command: str, arguments: list[str]) -> dict[str, Any]:
    """Only the flags that were typed, so that they beat the recipe and the defaults don't."""
    jsonargparse.set_parsing_settings(docstring_parse_attribute_docstrings=True)
    usage = f"litlora {command} [MODEL] [--config RECIPE] [--data FILE] [--OPTION VALUE ...]"
    parser = option_parser(prog=f"litlora {command}", description=COMMANDS[command], usage=usage)
    parser.add_argument("model", nargs="?", metavar="MODEL", help="Short for --checkpoint_dir.")
    parser.add_argument("--config", metavar="RECIPE", help="A YAML file of these options. Flags beat it.")
    known = [*OPTION_NAMES, "config", "help"]
    if command == "inspect_data":
        parser.add_argument("--json", type=bool, default=False, help="Print every row as JSON.")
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
    """`--data` is short for `--data.path`. Given again, it adds a file and does not replace the first."""
    expanded, name = [], "--data.path"
    for argument in arguments:
        if re.match(r"--data($|=)", argument):
            argument, name = argument.replace("--data", name, 1), "--data.path+"
        expanded.append(argument)
    return expanded
