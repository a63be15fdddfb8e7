"""The `data.*` options."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class DataOptions:
    """What to train on."""

    path: str | list[str] | None = None
    """A file, several files or a folder. `--data FILE` is short for it. Unset, a small demo set is used."""
    val_path: str | list[str] | None = None
    """Validation data. Unset, a share of the training rows is held out."""
    val_split_fraction: float | None = None
    """The share of rows to hold out. Unset, 0.05 up to 1,000 rows. 0 turns validation off."""
    mask_prompt: bool = True
    """Train on the answers and their stop token only."""
    prompt_style: Literal["auto", "alpaca"] = "auto"
    """`auto` is the model's own chat template."""
    chat_template: str | None = None
    """A `.jinja` file to use in place of the model's template."""
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`."""
    prompt_field: str | None = None
    """The field that holds the prompt, where it can't be recognised."""
    response_field: str | None = None
    """The field that holds the answer, where it can't be recognised."""
    response_marker: str | None = None
    """In `text` rows, train only on what follows this string."""
