"""The quantisation and prompt format that a run inherits from its initial adapter, which was trained to suit them."""

import contextlib
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from litlora.adapters.setup import initial_adapter
from litlora.chat_format.served_template import TEMPLATE_FILE
from litlora.chat_format.template import Style
from litlora.chat_format.tokenizer import Tokenizer
from litlora.checkpoint.folder import Checkpoint
from litlora.errors import InputError
from litlora.options.data import DataOptions
from litlora.options.parser import PathLike, flat_settings, flatten, parse_options
from litlora.options.recipes import read_recipe
from litlora.options.run import FinetuneOptions, Method
from litlora.output import unfailing_output
from litlora.runs.folder import RECIPE_FILE
from litlora.runs.initial import find_earlier_start

_PROMPT_FORMAT = ("prompt_style", "chat_template", "template_kwargs")
_ASKED_WITH = ("system_prompt", "prompt_template")


def parse_run_options(
    checkpoint_dir: PathLike | None, config: PathLike | None, overrides: Mapping[str, Any], method: Method | None = None
) -> tuple[FinetuneOptions, object | None]:
    """`parse_options`, with the initial adapter's `quantize` and prompt format wherever the user has named none.

    A saved recipe names every option, so it inherits nothing.
    """
    options, rows = parse_options(checkpoint_dir, config, overrides, method)
    if not options.initial_adapter:
        return options, rows
    named = flatten(FinetuneOptions, overrides) | flatten(FinetuneOptions, read_recipe(config) if config else {})
    # A resumed run keeps what it started with, whether or not it inherited that.
    earlier = find_earlier_start(options.initial_adapter, options.out_dir) if options.resume else None
    trained = earlier.options if earlier else _trained_format(options)
    inherited: dict[str, Any] = {}
    if "quantize" not in named and options.matmul == "exact" and trained.get("quantize"):
        inherited["quantize"] = trained["quantize"]
        options = replace(options, **inherited)
    defaults = {name: getattr(DataOptions(), name) for name in _PROMPT_FORMAT}
    if all(f"data.{name}" not in named and getattr(options.data, name) == value for name, value in defaults.items()):
        data = {name: value for name in defaults if (value := trained.get(f"data.{name}")) and value != defaults[name]}
        options = replace(options, data=replace(options.data, **data))
        inherited |= {f"data.{name}": value for name, value in data.items()}
    marker = trained.get("data.response_marker")
    if marker and "data.response_marker" not in named and options.data.mask_prompt:  # Or the prompts would be trained.
        options = replace(options, data=replace(options.data, response_marker=marker))
        inherited["data.response_marker"] = repr(marker)
    for name in _ASKED_WITH:
        if (text := trained.get(f"data.{name}")) and f"data.{name}" not in named:
            options = replace(options, data=replace(options.data, **{name: text}))
            inherited[f"data.{name}"] = f"{text!r:.80}"
    with unfailing_output():
        for name, value in inherited.items() if earlier is None else ():
            print(f"Using --{name} {value}, as the initial adapter was trained with it.", file=sys.stderr)
    return options, rows


def format_changes(options: FinetuneOptions, checkpoint: Checkpoint, tokenizer: Tokenizer) -> list[str]:
    """Notes on where the run still differs from its initial adapter's: by the user's choice, or because of its data."""
    if (adapter := initial_adapter(options)) is None:
        return []
    notes, quantize = [], _recipe(adapter.folder).get("quantize")
    if checkpoint.scheme is None and (adapter.folder / RECIPE_FILE).exists() and quantize != options.quantize:
        before, now = quantize or "none", options.quantize or "none"
        notes.append(f"The initial adapter was trained with --quantize {before}, but this run uses {now}.")
    if checkpoint.folded:
        notes.append(
            "Only the initial adapter's LoRA on the decoder's linear layers trains. Its other tensors, such as "
            "modules_to_save, stay as they are and are saved with the new adapter."
        )
    with contextlib.suppress(InputError):  # It has no tokenizer, or a template refuses so short a conversation.
        trained = Tokenizer.from_folder(adapter.folder)
        if trained.template and len({each.decode(each.encode_prompt("Hi")) for each in (trained, tokenizer)}) > 1:
            notes.append("The initial adapter was trained with a different prompt format than this run uses.")
    return notes


def _trained_format(options: FinetuneOptions) -> dict[str, Any]:
    """The options that repeat how the initial adapter was trained, by dotted name."""
    adapter = initial_adapter(options)
    assert adapter is not None
    checkpoint, recipe = Checkpoint.open(options.checkpoint_dir, options.access_token), _recipe(adapter.folder)
    style = recipe.get("data.prompt_style")
    trained = {"quantize": recipe.get("quantize") if checkpoint.scheme is None else None, "data.prompt_style": style}
    trained |= {f"data.{name}": recipe.get(f"data.{name}") for name in ("response_marker", *_ASKED_WITH)}
    # The adapter's own copy has `template_kwargs` written in, and is there when the file that its run named is gone.
    if style not in ("alpaca", "plain") and _has_custom_template(adapter.folder, checkpoint):
        trained["data.chat_template"] = str(adapter.folder / TEMPLATE_FILE)
    return trained


def _has_custom_template(adapter: Path, checkpoint: Checkpoint) -> bool:
    """Whether it is neither the model's template nor one of our styles, between which `auto` chooses by itself."""
    with contextlib.suppress(InputError):  # Either folder may lack a tokenizer.
        own, model = Tokenizer.from_folder(adapter), Tokenizer.from_folder(checkpoint.source.folder)
        usual = [model.template, *map(own.style_template, get_args(Style))]
        if own.template and (adapter / TEMPLATE_FILE).exists():
            return own.template.source not in [template.source for template in usual if template]
    return False


def _recipe(adapter: Path) -> dict[str, Any]:
    """Checked, and by dotted name. Empty for an adapter from another tool."""
    path = adapter / RECIPE_FILE
    return flat_settings(parse_options("any", path, {})[0]) if path.exists() else {}
