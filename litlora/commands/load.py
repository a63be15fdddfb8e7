"""`litlora.load`: a model to try."""

from typing import Any

from litlora.inference.llm import LLM
from litlora.inference.source import ModelSource
from litlora.options.command import check_options
from litlora.options.inference import ModelOptions
from litlora.options.parsing import PathLike


def load(path: PathLike, **options: Any) -> LLM:
    """Load a run's adapter folder with its base model, or a plain model by folder or hub id.

    Args:
        **options: `base_model`, `accelerator`, `devices`, `precision`, `quantize`, `memory_limit`, `stream_layers`,
            `cuda_graphs` and `access_token`, as `litlora generate --help` describes them.
    """
    settings = check_options(ModelOptions, {"checkpoint_dir": path, **options})
    return LLM(ModelSource.open(settings.checkpoint_dir, settings.base_model, settings.access_token), settings)
