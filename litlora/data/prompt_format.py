"""Choosing the template that a run trains with."""

from dataclasses import replace
from pathlib import Path

from litlora.checkpoint.template import ChatTemplate, Style, variables_read, with_defaults
from litlora.checkpoint.tokenizer import Tokenizer
from litlora.data.dataset import Dataset
from litlora.errors import DataError, OptionError
from litlora.options.data import DataOptions

STYLE_NAMES = {"alpaca": "the Alpaca style", "plain": "litlora's plain chat template"}


def given_template(options: DataOptions, tokenizer: Tokenizer) -> ChatTemplate | None:
    """The user's or the model's template, with `template_kwargs` written in. None if one of our styles applies."""
    template = None if options.prompt_style in STYLE_NAMES else tokenizer.template
    if options.chat_template:
        template = ChatTemplate(_read_template(Path(options.chat_template).expanduser()), tokenizer.special_tokens)
    if template is None and options.prompt_style == "template":
        raise OptionError(
            "--data.prompt_style is template, but the model has none. Give one with --data.chat_template."
        )
    known = variables_read(template.source) if template else set()
    if unknown := sorted(options.template_kwargs.keys() - known):
        raise OptionError(f"--data.template_kwargs sets {unknown}, which the template in use never reads. Remove that.")
    return template and replace(template, source=with_defaults(template.source, options.template_kwargs))


def own_style(options: DataOptions, datasets: list[Dataset]) -> Style:
    if options.prompt_style == "alpaca" or options.prompt_style == "plain":
        return options.prompt_style
    return "alpaca" if all(dataset.is_single_turn() for dataset in datasets) else "plain"


def _read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise DataError(f"Can't read --data.chat_template {str(path)!r:.200}: {cause}. Give a .jinja file.") from None
