"""`litlora.load`: a model for inference, and what the inference commands share."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from typing_extensions import Unpack

from litlora.errors import OptionError
from litlora.inference.llm import LLM
from litlora.inference.source import ModelSource
from litlora.options.inference import ChatOptions, ModelOptions
from litlora.options.keywords import ModelKeywords
from litlora.options.parser import PathLike, check_options


def load(path: PathLike, **options: Unpack[ModelKeywords]) -> LLM:
    """Load a run's adapter folder with its base model, or a plain model by folder or hub id.

    Args:
        **options: `base_model`, `accelerator`, `devices`, `precision`, `quantize`, `memory_limit`, `stream_layers`,
            `cuda_graphs` and `access_token`, as `litlora generate --help all` describes them.
    """
    settings = check_options(ModelOptions, {"checkpoint_dir": path, **options})
    return LLM(ModelSource.open(settings.checkpoint_dir, settings.base_model, settings.access_token), settings)


def answering_source(options: ChatOptions, temperature_given: bool) -> ModelSource:
    """Open the model of `generate` or `chat`, with the checks that need no weights."""
    options.require_temperature(given=temperature_given)
    source = ModelSource.open(options.checkpoint_dir, options.base_model, options.access_token)
    if options.compare:
        source.require_adapter("compare")
    return source


@contextmanager
def loaded(source: ModelSource, options: ModelOptions) -> Iterator[LLM]:
    """The model for the length of a command, with advice if it runs out of memory."""
    try:
        with LLM(source, options) as llm:
            yield llm
    except torch.OutOfMemoryError as error:
        raise OptionError(
            "The device ran out of memory. Lower --batch_size, or set --memory_limit below what is free, which leaves "
            f"more room for long prompts. Torch said: {str(error).splitlines()[0]}"
        ) from None
