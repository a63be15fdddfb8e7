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
from litlora.options.commands import DoctorOptions, DownloadOptions, GGUFOptions, MergeOptions, UploadOptions
from litlora.options.help import Option, declared_options, fill, format_options, option_classes
from litlora.options.inference import EvaluateOptions, GenerateOptions, TerminalChatOptions
from litlora.options.litgpt import translate_command
from litlora.options.parser import parse_flags, parse_options, positionals, recipe_text
from litlora.options.run import FinetuneOptions, Method, applies, method_defaults
from litlora.options.serve import ServeOptions
from litlora.output import unfailing_output, wrapped

_RECIPE_FLAGS = (
    Option("config", str, None, "A recipe: a YAML file of options, its URL, or a name such as llama-3.1-8b/qlora. "
           "Flags override it."),
    Option("print_config", bool, None, "Print every option as a recipe, and stop."),
)  # fmt: skip
_GRID_HELP = "Lists of values to try in every combination. Default: eight learning rates around the run's own."
_MODEL, _RUN = "HuggingFaceTB/SmolLM2-135M-Instruct", "out/finetune/lora"
_TRAINING = "data.path config out_dir resume devices train.epochs train.max_steps train.global_batch_size optimizer.lr"


@dataclass(frozen=True)
class Command:
    """Calls the function of the same name in `litlora`, with the flags that were typed as keyword arguments."""

    summary: str
    options: type
    usage: str  # The positional arguments
    examples: Sequence[str]  # Each without `litlora COMMAND`
    common: str = ""  # The options that the short help explains, separated by spaces. Empty for all of them
    method: Method | None = None
    json_help: str | None = None  # Adds --json to a run's options
    own_flags: Sequence[Option] = ()  # Further ones that only this command has

    @property
    def extra_flags(self) -> list[Option]:
        """Those that are not fields of its options."""
        flags = [*(_RECIPE_FLAGS if self.options is FinetuneOptions else ()), *self.own_flags]
        return [*flags, Option("json", bool, False, self.json_help)] if self.json_help else flags

    def parse(self, arguments: list[str]) -> dict[str, Any]:
        extra = {flag.name: flag.type for flag in self.extra_flags}
        settings = parse_flags(self.options, arguments, extra)
        if settings.pop("print_config", False):
            options = {name: value for name, value in settings.items() if name not in extra}
            if "config" not in settings:
                options.setdefault("checkpoint_dir", "MODEL")
            print(recipe_text(parse_options(None, settings.get("config"), options, self.method)[0]), end="")
            raise SystemExit(0)
        return settings

    def help(self, name: str, everything: bool = False) -> str:
        declared = [option for owner in option_classes(self.options) for option in declared_options(*owner)]
        defaults = method_defaults(self.method or "lora")
        options = {
            option.name: option._replace(default=defaults.get(option.name, option.default))
            for option in (*self.extra_flags, *declared)
            if self.method is None or applies(option.name, self.method)
        }
        labels = dict(zip(positionals(self.options), (word.strip("[]") for word in self.usage.split()), strict=True))
        chosen = options if everything or not self.common else self.common.split()
        explained = [options.pop(key) for key in dict.fromkeys([*labels, *chosen])]
        sections = [
            f"usage: litlora {name} {self.usage} [--OPTION VALUE ...]",
            fill(self.summary),
            "Examples:\n" + "\n".join(f"  litlora {name} {example}".rstrip() for example in self.examples),
            f"{'Common options' if options else 'Options'}:\n{format_options(explained, labels)}",
        ]
        if options:
            others = fill(" ".join(f"--{key}" for key in options), "  ")
            sections.append(f"Other options, which `litlora {name} --help all` explains:\n{others}")
        return "\n\n".join(sections)


COMMANDS = {
    "finetune_lora": Command(
        "Train LoRA adapters on one device or several.",
        FinetuneOptions,
        "[MODEL]",
        [
            f"{_MODEL} --data train.jsonl",
            "Qwen/Qwen3-8B --data pairs.jsonl --objective dpo --quantize nf4",
            "--config llama-3.1-8b/lora --data train.jsonl --devices 4",
        ],
        f"{_TRAINING} lora_r quantize",
        method="lora",
    ),
    "finetune_full": Command(
        "Train every weight, from a checkpoint or from scratch.",
        FinetuneOptions,
        "[MODEL]",
        [f"{_MODEL} --data train.jsonl", "openai-community/gpt2 --data book.txt --random_weights true"],
        f"{_TRAINING} random_weights",
        method="full",
    ),
    "sweep": Command(
        "Try several learning rates or other settings, and keep the best run.",
        FinetuneOptions,
        "[MODEL]",
        [f"{_MODEL} --data train.jsonl", f"{_MODEL} --data train.jsonl --grid '{{lora_r: [8, 32]}}'"],
        "grid data.path config out_dir resume devices train.epochs train.max_steps",
        method="lora",
        own_flags=[Option("grid", dict[str, Any], None, _GRID_HELP)],
    ),
    "plan": Command(
        "Predict a run's memory, time and settings, without downloading the weights.",
        FinetuneOptions,
        "[MODEL]",
        ["Qwen/Qwen3-8B --data train.jsonl", "Qwen/Qwen3-32B --devices 4 --gpu rtx4090"],
        "data.path config devices gpu memory_limit quantize train.max_seq_length method json",
        json_help="Print the plan as JSON.",
        own_flags=[Option("gpu", str | None, None, "Plan for this card, such as `rtx4090`, `a10g` or `h100`.")],
    ),
    "download": Command(
        "Download a model's config, tokenizer and weights.", DownloadOptions, "REPO_ID", [_MODEL, "list"]
    ),
    "inspect_data": Command(
        "Show what a run with the same flags would train on.",
        FinetuneOptions,
        "[MODEL]",
        [
            f"{_MODEL} --data train.jsonl",
            "Qwen/Qwen3-8B --data faq.csv --data.prompt_field q --data.response_field a",
        ],
        "data.path config data.prompt_field data.response_field data.mask_prompt train.max_seq_length json",
        json_help="Print every row as JSON.",
    ),
    "generate": Command(
        "Answer a prompt, or a file of them.",
        GenerateOptions,
        "MODEL",
        [f'{_RUN} --prompt "Name a fruit." --compare true', f"{_RUN} --prompt_file prompts.txt --json true"],
        "prompt prompt_file classify output sys_prompt max_new_tokens temperature compare json",
    ),
    "chat": Command(
        "Talk to a model.",
        TerminalChatOptions,
        "MODEL",
        [_RUN, f'{_MODEL} --sys_prompt "Be brief."'],
        "sys_prompt max_new_tokens temperature compare multiline",
    ),
    "serve": Command(
        "Serve a run's adapter and its base model through OpenAI's API.",
        ServeOptions,
        "MODEL",
        [_RUN, f"{_RUN} --name support --adapters sql=out/sql --port 8080"],
        "name adapters host port api_key",
    ),
    "evaluate": Command(
        "Measure a model and its base on held-out rows, a data file or benchmark tasks.",
        EvaluateOptions,
        "MODEL",
        [_RUN, f"{_RUN} --data test.jsonl", f"{_RUN} --tasks mmlu,gsm8k --num_fewshot 5 --limit 100"],
        "data.path tasks num_fewshot limit compare exact_match json",
    ),
    "merge_lora": Command(
        "Merge an adapter into its base model, for Transformers or Ollama.",
        MergeOptions,
        "RUN",
        [_RUN, f"{_RUN} --out_dir merged --precision bf16-true"],
    ),
    "export_gguf": Command("Write an adapter as GGUF, for llama.cpp.", GGUFOptions, "RUN", [_RUN]),
    "upload": Command(
        "Put an adapter or a model on the Hugging Face hub, privately by default.",
        UploadOptions,
        "FOLDER REPO_ID",
        [f"{_RUN} my-org/my-adapter --dry_run true", f"{_RUN} my-org/my-adapter"],
    ),
    "doctor": Command(
        "Check this machine, and print a report to paste into a bug report.", DoctorOptions, "[MODEL]", ["", _MODEL]
    ),
}


def main(argv: Sequence[str] | None = None) -> int:
    handlers = {signal.SIGTERM: signal.signal(signal.SIGTERM, _terminate)}
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it.
        handlers[signal.SIGHUP] = signal.signal(signal.SIGHUP, _terminate)
    try:
        arguments = translate_command(list(sys.argv[1:] if argv is None else argv))
        command = _command_parser().parse_args(arguments[:1]).command
        if "--help" in arguments or arguments[1:2] == ["-h"] or arguments[-1] == "-h":
            print(COMMANDS[command].help(command, everything=arguments[-2:] in (["--help", "all"], ["-h", "all"])))
            raise SystemExit(0)
        settings = COMMANDS[command].parse(arguments[1:])
        getattr(litlora, command)(**settings)
    except LitLoRAError as error:
        _print_last(f"Error: {error}")
        return 2 if isinstance(error, InputError) else 1
    except Interrupted as interruption:
        _print_last(str(interruption))
        return 128 + interruption.signal
    except KeyboardInterrupt:
        _print_last("Interrupted.")
        return 128 + signal.SIGINT
    except BrokenPipeError:  # The reader, such as `head`, has seen enough. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return 0


def _print_last(message: str) -> None:
    """Ctrl-C also ends a reader such as `tee`, and that must not change the exit status."""
    with unfailing_output():
        print(wrapped(message, sys.stderr), file=sys.stderr)


def _terminate(number: int, frame: object) -> NoReturn:
    """Raises, so that a command cleans up as it does after Ctrl-C."""
    raise Interrupted("Terminated.", number)


def _command_parser() -> argparse.ArgumentParser:
    examples = (f"finetune_lora {_MODEL} --data train.jsonl", f"chat {_RUN}", "finetune_lora --help")
    lines = [str(litlora.__doc__), "", "Examples:", *(f"  litlora {example}" for example in examples), "", "Commands:"]
    lines += [f"  {name:<15}{command.summary}" for name, command in COMMANDS.items()]
    parser = argparse.ArgumentParser(
        prog="litlora", description="\n".join(lines), formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--version", action="version", version=litlora.__version__)
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of the commands above")
    return parser
