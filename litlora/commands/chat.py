"""`litlora chat`."""

import contextlib
import dataclasses
import sys

from typing_extensions import Unpack

from litlora.commands.load import answering_source, loaded
from litlora.commands.terminal import show_side_by_side, show_stream, warn
from litlora.errors import DataError, InputError, Interrupted
from litlora.inference.llm import Chat
from litlora.inference.prompts import read_tools_option
from litlora.options.inference import SamplingOptions, TerminalChatOptions
from litlora.options.keywords import TerminalChatKeywords
from litlora.options.parser import PathLike, check_options

_HELP = "/reset forgets the conversation, /tool TEXT gives a tool's result, and /exit or Ctrl-D ends."


def chat(checkpoint_dir: PathLike, **options: Unpack[TerminalChatKeywords]) -> None:
    """Talk to a model on the terminal. From a program, use `litlora.load(...).chat()`.

    Args:
        **options: Those of `litlora chat --help all`.
    """
    settings = check_options(TerminalChatOptions, {"checkpoint_dir": checkpoint_dir, **options})
    source = answering_source(settings, temperature_given="temperature" in options)
    tools = read_tools_option(settings.tools)
    sampling = {option.name: getattr(settings, option.name) for option in dataclasses.fields(SamplingOptions)}
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (importing it gives `input` a history and editing keys)

    refused = 0
    with loaded(source, settings) as llm:
        models = {"Base": llm.base, "Tuned": llm} if settings.compare else {"": llm}
        chats: dict[str, Chat] = {}
        warn(("A line that holds only /send sends a message.\n" if settings.multiline else "") + _HELP)
        while (text := _read(settings.multiline)) is not None:
            if not chats or text.strip() == "/reset":
                chats = {
                    name: model.chat(settings.sys_prompt, tools=tools, **sampling) for name, model in models.items()
                }
            if text.strip() not in ("", "/reset"):
                role = "tool" if text.startswith("/tool ") else "user"
                refused += not _answer(chats, {"role": role, "content": text.removeprefix("/tool ")})
    if refused and not sys.stdin.isatty():  # A script can't see the errors, so it gets an exit status.
        raise DataError(f"{refused:,} of the messages got no answer, for the reasons above.")


def _read(multiline: bool) -> str | None:
    """The user's next message, or None at the end of the input."""
    lines: list[str] = []
    while True:
        try:
            line = input("" if lines or not sys.stdin.isatty() else ">> ").removeprefix("\ufeff").removesuffix("\r")
        except EOFError:
            return "\n".join(lines) or None
        except UnicodeDecodeError as error:
            raise DataError(f"The input is not {error.encoding} text. Save it with that encoding.") from None
        if line.strip() in ("/exit", "/quit"):
            return None
        if not multiline or (not lines and line.strip() == "/reset"):
            return line
        if line.strip() == "/send":
            return "\n".join(lines)
        lines.append(line)


def _answer(chats: dict[str, Chat], message: dict[str, str]) -> bool:
    """False for a message that is refused. Neither that nor Ctrl-C at a terminal ends the conversation."""
    try:
        if len(chats) == 1:
            show_stream(chats[""].stream(message))
        else:
            show_side_by_side({name: each.say(message) for name, each in chats.items()})
    except KeyboardInterrupt as interruption:
        if isinstance(interruption, Interrupted) or not sys.stdin.isatty():
            raise
        warn("\nThe answer was interrupted.")
        return True
    except InputError as error:
        warn(f"Error: {error}")
        return False
    if left_out := max(each.left_out for each in chats.values()):
        warn(f"The first {left_out} messages no longer fit the model's context, and were left out.")
    if any(each.cut_short for each in chats.values()):
        warn("The answer was cut short by --max_new_tokens or the context length.")
    return True
