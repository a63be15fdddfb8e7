"""From the user's options to the examples that a run trains and validates on, and the choice of chat template."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from litlora.chat_format.template import ChatTemplate, Clock, Style, variables_read, with_defaults
from litlora.chat_format.tokenizer import Tokenizer
from litlora.data.dataset import Dataset
from litlora.data.examples import DataKind, Examples, TracedExamples, hold_out
from litlora.data.render import Renderer
from litlora.data.sources import find_datasets
from litlora.data.stats import DataStats, count_of, wrapped
from litlora.errors import DataError, InputError, OptionError
from litlora.options.data import MAX_LABELS, DataOptions

ReadEmbedding = Callable[[Sequence[int]], np.ndarray]
# Rows that no gradient reached are near zero (Llama 3), or drift together and end up all but equal (SmolLM2).
_NEAR_ZERO = 0.01
_SAME_DIRECTION = 0.999
_SHOWN_LABELS = 20
STYLE_NAMES = {"alpaca": "the Alpaca style", "plain": "litlora's plain chat template"}
_TEMPLATE_REPLACED = (
    "Adapters on its layers can't teach them. To keep the template, start from the instruct model, "
    "train those tokens with --new_tokens, or set --data.prompt_style template."
)
_NO_LABELS = (
    "The answers are too many, too long or too rare to be taken for a set of labels. "
    f"If they are one, of up to {MAX_LABELS}, list them in --data.labels."
)
_TEMPLATE_KEPT = "The template is kept, since only some prompts have them. --data.prompt_style plain avoids them."


@dataclass(frozen=True)
class TemplateState:
    """The template and the times that it printed, which a resumed run must reuse. Unset, the current ones are used."""

    template: str | None = None  # Empty if one of our styles applies
    times: dict[str, str] = field(default_factory=dict)  # What the template printed, by format
    now: datetime | None = None


class WeightedFile(NamedTuple):
    path: str
    weight: float
    rows: int  # That are trained on
    rows_per_epoch: int


@dataclass(frozen=True)
class PreparedData:
    traced_train: TracedExamples
    traced_val: TracedExamples | None
    tokenizer: Tokenizer  # Carries the template that was used, and stops at the tokens that end its answers.
    notes: list[str]
    stats: list[DataStats]  # Of the training data and, if it has files of its own, the validation data.
    outside: TemplateState = field(default_factory=TemplateState)  # With this, `prepare` gives these tokens again.
    is_current: bool = True  # Would a run that began now get them too?
    labels: list[str] = field(default_factory=list)  # All the answers, if they come from a small set
    weights: list[WeightedFile] = field(default_factory=list)

    @property
    def train(self) -> Examples:
        return self.traced_train.examples

    @property
    def val(self) -> Examples | None:
        return None if self.traced_val is None else self.traced_val.examples

    @property
    def overlap(self) -> list[int]:
        """The numbers of the validation rows whose prompt is also trained on."""
        if self.traced_val is None:
            return []
        shared = np.isin(self.traced_val.prompts, self.traced_train.prompts)
        return np.unique(self.traced_val.row_numbers[shared]).tolist()


def prepare(
    options: DataOptions,
    tokenizer: Tokenizer,
    *,
    max_seq_length: int,
    seed: int,
    rows: object | None = None,
    read_embedding: ReadEmbedding | None = None,
    access_token: str | None = None,
    limit: int | None = None,
    outside: TemplateState | None = None,
    known_labels: Sequence[str] = (),
    template_name: str = "the model's chat template",
    kind: DataKind = "answers",
) -> PreparedData:
    """`rows` replaces `options.path`. `read_embedding` may download weights, so it is called once all rows are read.

    Args:
        known_labels: A row's label takes its spelling from these. Unlike with `options.labels`, it may be another.
        template_name: What the notes call the tokenizer's own template.
    """
    if max_seq_length < 2:
        raise OptionError(f"--train.max_seq_length is {max_seq_length}, but an example needs at least 2 tokens.")
    datasets, notes = find_datasets(options, rows, access_token, limit)
    datasets = [replace(dataset, labels=known_labels, kind=kind) for dataset in datasets]

    def tokenize(tokenizer: Tokenizer, template: ChatTemplate | None, why: str = "") -> tuple[PreparedData, Renderer]:
        """Without a template, one of our own styles is used."""
        name = options.chat_template or template_name
        if template is None:
            style = _own_style(options, datasets)
            template, name = tokenizer.style_template(style), STYLE_NAMES[style]
        renderer = Renderer(template, tokenizer, max_seq_length, options.mask_prompt)
        return _tokenize(datasets, renderer, notes, f"Prompts use {name}{why}."), renderer

    template, is_current = _choose_template(options, tokenizer, outside or TemplateState())
    automatic = options.prompt_style == "auto"
    data, renderer = tokenize(
        tokenizer, template, ", as the model has no template" if automatic and not template else ""
    )
    if automatic and template and read_embedding:
        untrained, fallback = _check_template(renderer.template_ids, renderer.exchange_ids, tokenizer, read_embedding)
        tokens = [tokenizer.decode([token]) for token in sorted(untrained)]
        if untrained and not fallback and np.isin(data.train.tokens[data.train.trained], list(untrained)).any():
            fallback = tokenizer  # An answer holds them, and the model could not learn to write it.
        if fallback:
            del data  # Or both sets of tokens would be in memory at once.
            data, _ = tokenize(fallback, None)
        if fallback or untrained:
            advice = _TEMPLATE_REPLACED if fallback else _TEMPLATE_KEPT
            data.notes.extend(
                [wrapped(f"The model never learned the chat template's tokens {tokens}."), wrapped(advice)]
            )
    if not is_current:
        data.notes.append("The chat template has changed or gone since the run began. The run keeps its own.")
    times = dict(template.clock.printed) if template else {}
    is_current &= all(Clock().strftime(format) == text for format, text in times.items())
    data = replace(data, outside=TemplateState(template.source if template else "", times), is_current=is_current)
    data = _with_validation(data, options, seed if options.seed is None else options.seed)
    return _with_weights(data, options, datasets[0].path_ends) if options.weights else data


def _tokenize(datasets: list[Dataset], renderer: Renderer, notes: list[str], template_note: str) -> PreparedData:
    train, train_stats = datasets[0].tokenize(renderer)
    options = datasets[0].options
    # Validation rows are spelt as the training rows are, but may have a label that those lack.
    spelt = options.labels or [*train_stats.answers.rows, *datasets[0].labels]
    others = (
        replace(each, options=replace(options, labels=None), labels=spelt).tokenize(renderer) for each in datasets[1:]
    )
    splits, all_stats = zip((train, train_stats), *others, strict=True)
    notes = notes + [note for stats in all_stats for note in stats.notes()]
    is_text = [schema.text is not None for schema in all_stats[0].schemas]
    if (marker := options.response_marker) and not any(is_text):
        raise OptionError(
            "--data.response_marker applies to `text` rows, and the data has none. Remove the option, or set it to "
            "null if it came from the initial adapter."
        )
    if all(is_text) and (options.chat_template or options.template_kwargs or options.prompt_style != "auto"):
        raise OptionError(
            "The data is `text` rows, which are used as they are. "
            "Remove --data.chat_template, --data.template_kwargs and --data.prompt_style. "
            "If a recipe sets the style, as LitGPT's do, add --data.prompt_style auto."
        )
    if all(is_text) and options.system_prompt:
        raise OptionError("The data is `text` rows, which have no place for --data.system_prompt. Set it to null.")
    if any(is_text) and (marker or train_stats.kind == "answers") and train_stats.kind != "prompts":
        trained = f"what follows the last {marker!r}" if marker else "every token, as no --data.response_marker is set"
        notes.append(wrapped(f"Text is used as it is, and the loss covers {trained}."))
    if not all(is_text):
        notes.append(template_note)
    tokenizer = renderer.tokenizer
    template = tokenizer.style_template("text") if all(is_text) else renderer.turns.template
    if usual := renderer.variables.usual():
        template = replace(template, source=with_defaults(template.source, usual))
        notes.append(wrapped(f"Most rows are rendered with {usual!r:.200}, so prompts will be too."))
    tokenizer = replace(tokenizer, template=template, stop_ids=tokenizer.stop_ids | renderer.turns.stop_ids)
    labels = train_stats.answers.labels(datasets[0].labels) if options.labels is None else options.labels
    if labels:
        notes.append(_describe_labels(labels, train_stats))
    elif (
        options.labels is None
        and train_stats.kind == "answers"
        and all(schema.has_class_field for schema in train_stats.schemas)
    ):
        notes.append(wrapped(_NO_LABELS))
    return PreparedData(train, splits[1] if len(splits) > 1 else None, tokenizer, notes, list(all_stats), labels=labels)


def _describe_labels(labels: list[str], stats: DataStats) -> str:
    counts = ", ".join(f"{label!r} ({stats.answers.rows[label]:,})" for label in labels[:_SHOWN_LABELS])
    return wrapped(f"The answers are {len(labels)} labels: {counts}{', ...' if labels[_SHOWN_LABELS:] else '.'}")


def _with_weights(data: PreparedData, options: DataOptions, path_ends: Sequence[int]) -> PreparedData:
    """This follows the validation split, so that a held-out row is neither repeated nor trained on."""
    by_file = data.stats[0].rows_by_file
    last_rows = np.cumsum([0, *(by_file[file] for file in range(path_ends[-1]))])[list(path_ends)]
    counts = np.diff(np.searchsorted(data.traced_train.row_numbers, last_rows, side="right"), prepend=0).tolist()
    mix = []
    for path, weight, rows in zip(options.path or (), options.weights or (), counts, strict=True):
        if not rows:
            raise DataError(f"{path} has a weight, but leaves no rows to train on. Add rows, or leave it out.")
        mix.append(WeightedFile(path, weight, rows, max(1, round(weight * rows))))
    train = replace(data.train, mix=np.array([(file.rows, file.rows_per_epoch) for file in mix], np.int64))
    data.notes.extend(
        f"Weight {file.weight:g} for {file.path}: an epoch takes {count_of(file.rows_per_epoch)} from its "
        f"{file.rows:,}, which is {file.rows_per_epoch / train.epoch_rows:.0%} of the epoch."
        for file in mix
    )
    return replace(data, traced_train=replace(data.traced_train, examples=train), weights=mix)


def _with_validation(data: PreparedData, options: DataOptions, seed: int) -> PreparedData:
    if data.traced_val is not None:
        if overlap := data.overlap:
            data.notes.append(f"In {count_of(len(overlap))} of the validation data, the prompt is also trained on.")
        return data
    held_out = hold_out(data.traced_train.prompts, options.val_split_fraction, seed)
    if not held_out.any():
        if options.val_split_fraction != 0:
            data.notes.append("There are too few different prompts to hold any out, so there is no validation.")
        return data
    train, val = data.traced_train.divide(held_out)
    data.notes.append(
        f"Held out {count_of(val.examples.row_count)} for validation, with prompts that are not trained on."
    )
    return replace(data, traced_train=train, traced_val=val)


def _choose_template(
    options: DataOptions, tokenizer: Tokenizer, outside: TemplateState
) -> tuple[ChatTemplate | None, bool]:
    """The template, or None if one of our styles applies. And whether a new run would get the same one."""
    try:
        current = _given_template(options, tokenizer)
    except InputError:
        if outside.template is None:
            raise
        current = None
    source = current.source if current else ""
    chosen = source if outside.template is None else outside.template
    clock = Clock(outside.now or datetime.now(), dict(outside.times))
    return ChatTemplate(chosen, tokenizer.special_tokens, clock) if chosen else None, chosen == source


def _given_template(options: DataOptions, tokenizer: Tokenizer) -> ChatTemplate | None:
    """The user's or the model's template, with `template_kwargs` written in."""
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


def _own_style(options: DataOptions, datasets: list[Dataset]) -> Style:
    if options.prompt_style == "alpaca" or options.prompt_style == "plain":
        return options.prompt_style
    return "alpaca" if all(dataset.is_single_turn() for dataset in datasets) else "plain"


def _read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise DataError(f"Can't read --data.chat_template {str(path)!r:.200}: {cause}. Give a .jinja file.") from None


class _Untrained(NamedTuple):
    ids: set[int]
    fallback: Tokenizer | None  # If the template can't be kept, the tokenizer with an EOS that the model can write.


def _check_template(
    template_ids: set[int], exchange_ids: set[int], tokenizer: Tokenizer, read_embedding: ReadEmbedding
) -> _Untrained:
    """Find the template's tokens that a base model never learned. It is kept if a plain exchange needs none."""
    template_ids = template_ids - tokenizer.trained.keys()
    if not template_ids:
        return _Untrained(set(), None)
    names = ("eos_token", "bos_token", "pad_token", "unk_token")
    named = [token for name in names for token in tokenizer.encode(tokenizer.special_tokens.get(name, ""))]
    # Later tokens are left alone: a tokenizer can have a few more than the embedding has rows.
    last = max(template_ids)
    endings = [named[0], *sorted(tokenizer.stop_ids), *(token for token in named if token <= last)]
    others = [token for token in sorted(tokenizer.backend.get_added_tokens_decoder()) if token <= last][-256:]
    untrained = _find_untrained(sorted({*template_ids, *endings, *others}), tokenizer, read_embedding)
    untrained -= tokenizer.trained.keys()
    found = untrained & template_ids
    # A token that doubles as padding keeps a zero input row even in a model that has learned to write it.
    essential = found & exchange_ids
    if len(essential) < 2 and essential <= set(named):
        return _Untrained(found - set(named), None)
    eos = next((token for token in endings if token not in untrained), endings[0])
    return _Untrained(found, tokenizer.with_eos(eos))


def _find_untrained(ids: list[int], tokenizer: Tokenizer, read_embedding: ReadEmbedding) -> set[int]:
    ordinary = tokenizer.encode("It is one of the things that we have to do, and so they will.")
    rows, ordinary_rows = np.split(read_embedding(ids + ordinary), [len(ids)])
    norms = np.linalg.norm(rows, axis=1)
    directions = rows / np.maximum(norms, 1e-30)[:, None]
    has_twin = (directions @ directions.T > _SAME_DIRECTION).sum(axis=1) > 1
    is_tiny = norms < _NEAR_ZERO * np.median(np.linalg.norm(ordinary_rows, axis=1))
    return {token for token, untrained in zip(ids, has_twin | is_tiny, strict=True) if untrained}
