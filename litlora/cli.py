"""The `litlora` command: flags in, one of the package's public functions called, errors out without a traceback."""

import argparse
import os
import re
import signal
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


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    command = _command_parser().parse_args(arguments[:1]).command
    on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as after Ctrl-C.
    try:
        settings = _parse_flags(command, arguments[1:])
        getattr(litlora, command)(**settings)
    except LitLoRAError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("Interrupted. Of a run, only the step-* and final folders that it had saved remain.", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # The reader, such as `head`, has seen enough. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    finally:
        signal.signal(signal.SIGTERM, on_terminate)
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
