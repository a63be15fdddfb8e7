"""The `data.*` options."""

import io
import json
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from litlora.errors import OptionError
from litlora.options.prompt_template import PromptTemplate, parse_template

PromptStyle = Literal["auto", "template", "alpaca", "plain"]
ROW_OPTIONS = ("data.path", "data.val_path")  # From Python, these also take the rows themselves.
MAX_LABELS, _MAX_WEIGHT = 200, 1000
_SET_BY_LITLORA = ("messages", "tools", "documents", "add_generation_prompt", "bos_token", "eos_token")
_FIELD_OPTIONS = ("prompt_field", "response_field", "rejected_field", "messages_field", "text_field")


class SplitRows(NamedTuple):
    """Rows from Python, where validation rows are among them. Without those, the training rows need no wrapper."""

    path: object | None
    val_path: object


def check_encoding(encoding: str | None) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding="utf-8" if encoding is None else encoding)
    except (LookupError, ValueError):
        raise OptionError(
            f"--data.encoding is {encoding!r:.60}, which is not a text encoding. "
            "Use one of Python's names, such as cp1252, utf-16-le, shift_jis or gb18030."
        ) from None


def check_labels(option: str, labels: list[str] | None) -> None:
    if labels and not (
        2 <= len(set(labels)) == len(labels) <= MAX_LABELS and all(x and x == x.strip() for x in labels)
    ):
        raise OptionError(
            f"{option} takes 2 to {MAX_LABELS} different labels with no outer spaces, as in '[positive, negative]'."
        )


def rows_by_option(rows: object | None) -> dict[str, object]:
    """The rows that stand in place of `path` and of `val_path`, where there are any."""
    given = rows._asdict() if isinstance(rows, SplitRows) else {"path": rows}
    return {name: value for name, value in given.items() if value is not None}


@dataclass(frozen=True)
class DataOptions:
    """What to train on."""

    path: str | list[str] | None = None
    """The data: a file (JSONL, JSON, CSV, Parquet, text and more), several files, a folder or a hub dataset. `--data`
    is short for it. Training without it uses a small demo set."""
    weights: list[float] | None = None
    """One for each file of `data.path`: how many times an epoch takes its rows. With `[3, 0.5]`, it takes each row of
    the first file three times, and half of the second, a different half each time. Default: 1 each."""
    url: str | None = None
    """Where the file `data.path` is downloaded from, if it is absent."""
    download_dir: str | None = None
    """Where a hub dataset's files are kept. Default: in the Hugging Face cache."""
    encoding: str | None = None
    """The encoding of text files that have no byte-order mark, such as `cp1252` or `gb18030`. Default: UTF-8."""
    val_path: str | list[str] | None = None
    """Validation data. Default: a fraction of the training rows is held out."""
    val_split_fraction: float | None = None
    """The fraction of rows to hold out for validation. 0 turns validation off. Default: 0.05, up to 1,000 rows."""
    seed: int | None = None
    """Seeds the validation split and the order of the rows. Default: `seed`."""
    mask_prompt: bool = True
    """Compute the loss only on the answers and their stop tokens, not on the prompts."""
    prompt_style: PromptStyle = "auto"
    """`auto` is the chat template, unless there is none or the model never learned its tokens: then `alpaca` for single
    turns and `plain` for conversations and tools. `template` is the chat template in any case."""
    chat_template: str | None = None
    """A `.jinja` file to use in place of the model's template."""
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`."""
    system_prompt: str | None = None
    """The system message, for rows that have none. It is saved with the adapter, and added to later prompts too."""
    prompt_template: str | None = None
    """A prompt made of a row's fields, as in `Classify: {text}`. `\\n` is a line break, and `{{` a brace. It is saved
    with the adapter, and later prompts fill it too."""
    labels: list[str] | None = None
    """All the answers that a classifier can give. They are saved with the adapter, and `[]` saves none. Default: the
    data's answers, if they come from a small set."""
    prompt_field: str | list[str] | None = None
    """The field that holds the prompt, where it can't be recognised. An `input` or `context` field is added to it.
    A list joins exactly those fields."""
    response_field: str | None = None
    """The field that holds the answer, where it can't be recognised."""
    rejected_field: str | None = None
    """The field that holds a pair's rejected answer, where it can't be recognised. `response_field` holds the chosen
    one."""
    messages_field: str | None = None
    """The field that holds a conversation, where it can't be recognised."""
    text_field: str | None = None
    """The field that holds plain text, where it can't be recognised."""
    response_marker: str | None = None
    """In `text` rows, train only on what follows the last occurrence of this string."""
    keep_reasoning: bool = True
    """Train on the reasoning fields of the answers. Turn it off for a template that has no place for them."""
    allow_json: bool = False
    """Write any list or object that stands in place of text as JSON, instead of stopping. An answer that is a plain
    object is written so in any case."""
    skip_refused_rows: bool = False
    """Skip and count the rows that the chat template rejects or would drop text from, instead of stopping."""
    skip_by_label: bool | None = None
    """Skip the rows whose `label` or `weight` is false, 0 or -1, as in KTO data. `false` trains on every row.
    Default: they are skipped, unless the field holds classes."""

    def __post_init__(self) -> None:
        texts = ("chat_template", "system_prompt", "prompt_template", "response_marker")
        for name in ("path", "val_path", *texts, *_FIELD_OPTIONS):
            if isinstance(value := getattr(self, name), str | list) and not value:
                raise OptionError(f"--data.{name} is empty. Give it a value or leave it out.")
        if self.url is not None and not (isinstance(self.path, str) and self.url.startswith(("https://", "http://"))):
            raise OptionError("--data.url needs an http or https address, and one file to save it as in --data.path.")
        if self.seed is not None and not 0 <= self.seed < 2**63:
            raise OptionError(f"--data.seed is {self.seed}. Use at least 0 and less than 2**63.")
        if self.val_split_fraction is not None and not 0 <= self.val_split_fraction < 1:
            raise OptionError(
                f"--data.val_split_fraction is {self.val_split_fraction}. Use at least 0 and less than 1."
            )
        if self.val_path is not None:
            self.refuse_split_fraction()
        if self.chat_template and self.prompt_style in ("alpaca", "plain"):
            raise OptionError(f"--data.prompt_style {self.prompt_style} replaces --data.chat_template. Give only one.")
        if sum(map(bool, (self.prompt_field or self.response_field, self.messages_field, self.text_field))) > 1:
            raise OptionError(
                "Give only one of --data.text_field, --data.messages_field, "
                "and --data.prompt_field with --data.response_field."
            )
        if self.response_marker and not self.mask_prompt:
            raise OptionError(
                "--data.response_marker masks the prompt, but --data.mask_prompt is false. Give only one."
            )
        self._check_template_kwargs()
        self._check_prompt_template()
        self._check_weights()
        check_labels("--data.labels", self.labels)
        check_encoding(self.encoding)

    @property
    def template(self) -> PromptTemplate | None:
        return parse_template(self.prompt_template) if self.prompt_template else None

    @property
    def prompt_fields(self) -> list[str]:
        """Those that the user has named for the prompt."""
        if self.prompt_field:
            return [self.prompt_field] if isinstance(self.prompt_field, str) else self.prompt_field
        return self.template.fields if self.template else []

    def refuse_split_fraction(self) -> None:
        if self.val_split_fraction is not None:
            raise OptionError("--data.val_path takes the place of --data.val_split_fraction. Give only one.")

    def _check_prompt_template(self) -> None:
        if self.prompt_template:  # A shell passes "\n" on as two characters. Other programs read the saved recipe.
            object.__setattr__(self, "prompt_template", self.prompt_template.replace("\\n", "\n"))
        if (template := self.template) is None:
            return
        for name in ("messages_field", "text_field", "response_marker"):
            if getattr(self, name):
                raise OptionError(f"--data.prompt_template makes a prompt of fields, so remove it or --data.{name}.")
        if self.prompt_field and len(template.fields) > 1:
            raise OptionError("--data.prompt_template names the prompt's fields itself. Remove --data.prompt_field.")

    def _check_weights(self) -> None:
        if self.weights is None:
            return
        if not isinstance(self.path, list) or not 1 < len(self.path) == len(self.weights):
            raise OptionError(
                "--data.weights needs two or more files in --data, and one weight for each, "
                "as in --data a.jsonl b.jsonl --data.weights '[3, 1]'."
            )
        if not all(0 < weight <= _MAX_WEIGHT for weight in self.weights):
            raise OptionError(
                f"--data.weights is {self.weights}. Keep each above 0 and at most {_MAX_WEIGHT:,}, and leave out "
                "a file that should not be trained on."
            )

    def _check_template_kwargs(self) -> None:
        """They are written into the saved template as literals, so they must be plain values."""
        if taken := [name for name in self.template_kwargs if name in _SET_BY_LITLORA]:
            raise OptionError(f"--data.template_kwargs can't set {taken}, which come from the data and the tokenizer.")
        try:
            json.dumps(self.template_kwargs, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise OptionError(f"--data.template_kwargs must hold JSON values: {error}. Put dates in quotes.") from None
