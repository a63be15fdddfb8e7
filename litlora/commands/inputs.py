"""Opening a run's model and reading its data before any weights load, so that bad input fails in seconds."""

import contextlib
import functools
import heapq
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from huggingface_hub.utils import disable_progress_bars

from litlora.adapters.setup import initial_adapter, require_initial_fit, training_tokenizer, with_initial_changes
from litlora.checkpoint.folder import Checkpoint, WeightedCheckpoint
from litlora.checkpoint.random_weights import with_random_weights
from litlora.checkpoint.side_files import CARRIED_FILES
from litlora.checkpoint.storage import require_one_format
from litlora.data.prepare import PreparedData, ReadEmbedding, TemplateState, prepare
from litlora.errors import CheckpointError, OptionError
from litlora.generation.engine import answer_limit
from litlora.objectives import objective_of, settings_of
from litlora.options.objective import USUAL_GENERATIONS, USUAL_NEW_TOKENS, ObjectiveOptions
from litlora.options.recipes import read_recipe
from litlora.options.run import FinetuneOptions
from litlora.parallel.devices import Devices
from litlora.planner.hardware import Hardware, native_precision
from litlora.planner.inputs import PlanInputs
from litlora.runs.folder import RECIPE_FILE
from litlora.runs.outside import prepare_as_begun
from litlora.train.rewards import with_absolute_files


@dataclass(frozen=True)
class Inputs:
    options: FinetuneOptions  # With the objective's defaults filled in
    checkpoint: Checkpoint
    data: PreparedData
    weights: Callable[[], WeightedCheckpoint]  # Downloads and checks them, the first time that it is called


def read_inputs(
    options: FinetuneOptions, rows: object | None, devices: Devices | None = None, outside: TemplateState | None = None
) -> Inputs:
    """With `devices`, a run that can't fit on them is refused before any weights are downloaded."""
    checkpoint = open_model(options)
    if devices is not None:  # Reading the data may already need the embedding.
        _require_memory(PlanInputs.assuming(options, checkpoint, 2), devices)
    weights = functools.cache(lambda: _starting_weights(options, checkpoint))
    # A template's tokens that the model never learned matter only while the embedding is frozen.
    read_embedding = None if options.method == "full" else lambda ids: weights().embedding_rows(ids)
    read = functools.partial(read_data, options, checkpoint, rows, read_embedding)
    data = read(outside) if outside else prepare_as_begun(options, read, weights)
    options = with_objective_defaults(options, data)
    if devices is not None:
        _require_memory(PlanInputs(options, checkpoint, data.train, data.val), devices)
    if switched_off := checkpoint.config.switched_off:
        data.notes.append(f"The model's own {', '.join(switched_off)} will be off, as when it generates.")
    return Inputs(options, checkpoint, data, weights)


def _starting_weights(options: FinetuneOptions, checkpoint: Checkpoint) -> WeightedCheckpoint:
    if options.method == "full":
        with contextlib.suppress(CheckpointError), disable_progress_bars():  # Such as the licence, for the saved model
            checkpoint.source.require(CARRIED_FILES, options.access_token)
    if options.random_weights:
        return with_random_weights(checkpoint, options.seed)
    return with_initial_changes(options, checkpoint.with_weights(options.access_token))


def open_model(options: FinetuneOptions) -> Checkpoint:
    checkpoint = Checkpoint.open(options.checkpoint_dir, options.access_token)
    require_one_format(checkpoint.source.name, checkpoint.scheme, options.quantize, options.matmul)
    config = checkpoint.config
    if options.method == "full" and checkpoint.scheme is not None:
        raise OptionError(
            f"{checkpoint.source.name} is quantised, so its weights can't be trained. "
            "Use its unquantised version, or finetune_lora."
        )
    if (options.lora_layers or 0) > config.layers:
        raise OptionError(f"lora_layers is {options.lora_layers}, but the model has {config.layers} layers. Lower it.")
    if config.context_limit and (options.train.max_seq_length or 0) > config.context:
        raise OptionError(
            f"train.max_seq_length is {options.train.max_seq_length}, but {checkpoint.source.name} "
            f"{config.context_limit}. Lower it, or leave it unset."
        )
    checkpoint = with_initial_changes(options, checkpoint)
    require_initial_fit(options, checkpoint)
    return checkpoint


def read_data(
    options: FinetuneOptions,
    checkpoint: Checkpoint,
    rows: object | None,
    read_embedding: ReadEmbedding | None = None,
    outside: TemplateState | None = None,
) -> PreparedData:
    objective = objective_of(options)
    data = prepare(
        options.data,
        training_tokenizer(options, checkpoint),
        max_seq_length=options.train.max_seq_length or checkpoint.config.context,
        seed=options.seed,
        rows=rows,
        access_token=options.access_token,
        read_embedding=read_embedding,
        outside=outside,
        known_labels=_initial_labels(options) if options.data.labels is None and objective.data == "answers" else (),
        kind=objective.data,
    )
    splits = [split for split in (data.train, data.val) if split is not None]
    checkpoint.require_token(max(int(split.tokens.max()) for split in splits), data.tokenizer.trained)
    for split in splits if objective.scores_prompts else ():
        split.score_prompts()
    return data


def with_objective_defaults(options: FinetuneOptions, data: PreparedData) -> FinetuneOptions:
    """So that a saved recipe gives the same run in any release."""
    settings, objective = options.objective, objective_of(options)
    values: dict[str, Any] = settings_of(objective)
    if objective.data == "prompts":
        values["num_generations"] = settings.num_generations or USUAL_GENERATIONS
        values["max_new_tokens"] = settings.max_new_tokens or _new_tokens(settings, data)
        values["rewards"] = settings.rewards and with_absolute_files(settings.rewards)
    return replace(options, objective=settings.changed(**values))


def _new_tokens(settings: ObjectiveOptions, data: PreparedData) -> int:
    """A short expected answer is often only the result, which the model should have room to work out."""
    longest = heapq.nlargest(8, (row.expected for row in data.stats[0].for_rewards.values()), key=len)
    limit = answer_limit(max(len(data.tokenizer.encode(text)) for text in longest))
    return limit if settings.rewards == ["exact_match"] else max(limit, USUAL_NEW_TOKENS)


def _initial_labels(options: FinetuneOptions) -> list[str]:
    """A classifier that trains on with rows of a few classes still knows the others."""
    if (adapter := initial_adapter(options)) is None or not (adapter.folder / RECIPE_FILE).exists():
        return []
    return (read_recipe(adapter.folder / RECIPE_FILE).get("data") or {}).get("labels") or []


def _require_memory(inputs: PlanInputs, devices: Devices) -> None:
    options = inputs.options
    precision = options.precision or (native_precision(torch.device("cpu")) if devices.type == "cpu" else "bf16-true")
    inputs.fitting_planner(precision, Hardware.at_best(devices, inputs.empty_model(precision), options.memory_limit))
