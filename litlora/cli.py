"""The `litlora` command: flags in, one of the package's public functions called, errors out without a traceback."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import litlora
from litlora.errors import InputError, Interrupted, LitLoRAError
from litlora.options.command import parse_flags
from litlora.options.download import DownloadOptions
from litlora.options.export import GGUFOptions, MergeOptions, UploadOptions
from litlora.options.inference import EvaluateOptions, GenerateOptions, TerminalChatOptions
from litlora.options.litgpt import translate_command
from litlora.options.run_flags import parse_run_flags


@dataclass(frozen=True)
class Command:
    """Calls the function of the same name in `litlora`, with the flags that were typed as keyword arguments."""

    summary: str
    options: type | None = None  # Its own dataclass. Without one it takes a run's options
    json_help: str | None = None  # Adds --json to a run's options

    def parse(self, name: str, arguments: list[str]) -> dict[str, Any]:
        if self.options is None:
            return parse_run_flags(name, self.summary, arguments, self.json_help)
        return parse_flags(self.options, name, self.summary, arguments)


COMMANDS = {
    "finetune_lora": Command("Train LoRA adapters on one device or several."),
    "finetune_full": Command("Train every weight, from a checkpoint or from scratch."),
    "plan": Command(
        "Show the settings and the memory of a run with the same flags, from config.json alone.",
        json_help="Print the plan as JSON.",
    ),
    "download": Command("Download the files that litlora needs of a model.", DownloadOptions),
    "inspect_data": Command(
        "Show what a run with the same flags would train on.", json_help="Print every row as JSON."
    ),
    "generate": Command("Answer a prompt, or a file of them.", GenerateOptions),
    "chat": Command("Talk to a model.", TerminalChatOptions),
    "evaluate": Command("Measure a model and its base on a data file or on benchmark tasks.", EvaluateOptions),
    "merge_lora": Command("Write an adapter and its base model as one Hugging Face folder.", MergeOptions),
    "export_gguf": Command("Write an adapter for llama.cpp and Ollama.", GGUFOptions),
    "upload": Command("Put an adapter or a model on the Hugging Face hub, privately by default.", UploadOptions),
}


def main(argv: Sequence[str] | None = None) -> int:
    on_terminate = signal.signal(signal.SIGTERM, _terminate)
    try:
        arguments = translate_command(list(sys.argv[1:] if argv is None else argv))
        command = _command_parser().parse_args(arguments[:1]).command
        settings = COMMANDS[command].parse(command, arguments[1:])
        getattr(litlora, command)(**settings)
    except LitLoRAError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except Interrupted as interruption:
        print(interruption, file=sys.stderr)
        return 128 + interruption.signal
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # The reader, such as `head`, has seen enough. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    finally:
        signal.signal(signal.SIGTERM, on_terminate)
    return 0


def _terminate(number: int, frame: object) -> NoReturn:
    """So that a command cleans up as after Ctrl-C."""
    raise Interrupted("Terminated.", number)


def _command_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="litlora", description=litlora.__doc__)
    parser.add_argument("--version", action="version", version=litlora.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        commands.add_parser(name, help=command.summary)
    return parser
