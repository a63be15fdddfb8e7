"""The flags of the commands that take a run's options."""

import json
import os
import re
import shlex
from typing import Any

import jsonargparse
import yaml

from litlora.errors import OptionError
from litlora.options import litgpt
from litlora.options.parsing import (
    OPTION_NAMES,
    SWITCHES,
    flat_settings,
    option_parser,
    parse_options,
    read_value,
    recipe_text,
    refuse_unknown,
)
from litlora.options.run import FinetuneOptions, Method, applies, refuse_for

_METHODS: dict[str, Method] = {"finetune_lora": "lora", "finetune_full": "full"}


def parse_run_flags(command: str, summary: str, arguments: list[str], json_help: str | None) -> dict[str, Any]:
    """Only the flags that were typed, so that they beat the recipe and the defaults don't."""
    jsonargparse.set_parsing_settings(docstring_parse_attribute_docstrings=True)
    usage = f"litlora {command} [MODEL] [--config RECIPE] [--data FILE] [--OPTION VALUE ...]"
    method = _METHODS.get(command)
    parser = option_parser(method, prog=f"litlora {command}", description=summary, usage=usage)
    parser.add_argument("model", nargs="?", metavar="MODEL", help="Short for --checkpoint_dir.")
    parser.add_argument(
        "--config",
        metavar="RECIPE",
        help="A YAML file of these options, its address, or a name such as llama-3.1-8b/qlora. Flags beat it.",
    )
    parser.add_argument("--print_config", action="store_true", help="Print every option as a recipe, and stop.")
    known = [*OPTION_NAMES, "config", "print_config", "help"]
    if json_help:
        parser.add_argument("--json", type=bool, default=False, nargs="?", const=True, help=json_help)
        known.append("json")

    if sum(argument.partition("=")[0] == "--config" for argument in arguments) > 1:
        raise OptionError("--config was given twice. Keep one recipe, and give what differs as flags.")
    unchecked, arguments = _set_aside(arguments)
    arguments = _expand_data(arguments)
    for argument in arguments:
        flag = re.match(r"--(\w[\w.-]*)", argument)
        if flag and flag[1] not in known and not flag[1].startswith("data.template_kwargs."):
            refuse_unknown(flag[1], known)
        if flag and method and not applies(flag[1], method):
            refuse_for(flag[1], method)
    settings = parser.parse_args(arguments, defaults=False).as_dict()
    model = settings.pop("model", None)
    if model and settings.setdefault("checkpoint_dir", model) != model:
        raise OptionError(f"Two models were named: {model} and {settings['checkpoint_dir']}. Keep one.")
    settings |= unchecked
    if settings.pop("print_config", False):
        _print_config(settings, method)
        raise SystemExit(0)
    return settings


def command_line(options: FinetuneOptions) -> str:
    """For a POSIX shell: the command that gives these options, without the token and without the defaults."""
    defaults = flat_settings(FinetuneOptions(options.checkpoint_dir, method=options.method))
    command = next(name for name, method in _METHODS.items() if method == options.method)
    lines = [shlex.join(["litlora", command, options.checkpoint_dir])]
    for name, value in flat_settings(options).items():
        if value != defaults[name]:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            lines.append(f"--{name}={shlex.quote(text)}")
    return " \\\n  ".join(lines)


def _set_aside(arguments: list[str]) -> tuple[dict[str, Any], list[str]]:
    """LitGPT's flags, whose values are checked once they are translated, and the arguments for the parser."""
    unchecked: dict[str, Any] = {}
    rest: list[str] = []
    waiting = list(reversed(arguments))
    while waiting:
        argument = waiting.pop()
        if not argument.startswith("--"):
            rest.append(argument)
            continue
        name, equals, text = argument[2:].partition("=")
        name = litgpt.short_name(name)
        has_value = equals or (waiting and not waiting[-1].startswith("--"))
        text = text if equals or not has_value else waiting[-1]
        if not has_value and name in SWITCHES:
            rest.append(f"--{name}=true")
            continue
        if name == "resume" and os.path.isdir(text):
            raise OptionError(f"--resume takes true or false, not {text}. Name the run's folder with --out_dir.")
        is_group = name == "optimizer" or (name == "data" and text.startswith("{"))
        if not (is_group or name in litgpt.KEYS or (name in litgpt.WIDER_KEYS and has_value)):
            rest.append(f"--{name}={text}" if equals else f"--{name}")
            continue
        if not has_value:
            raise OptionError(f"--{name} has no value. Give it one, or leave it out for the default.")
        if not equals:
            waiting.pop()
        try:
            value = read_value(text)
        except yaml.YAMLError:
            value = text
        if isinstance(value, dict) and is_group:
            unchecked |= {f"{name}.{key}": item for key, item in value.items()}
        else:
            unchecked["optimizer.class_path" if is_group else name] = value
    return unchecked, rest


def _print_config(settings: dict[str, Any], method: Method | None) -> None:
    options = {name: value for name, value in settings.items() if name not in ("config", "json")}
    if "config" not in settings:
        options.setdefault("checkpoint_dir", "MODEL")
    print(recipe_text(parse_options(None, settings.get("config"), options, method)[0]), end="")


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
