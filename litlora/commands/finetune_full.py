"""`litlora finetune_full`."""

from collections.abc import Iterable, Mapping

from typing_extensions import Unpack

from litlora.commands.finetune_lora import finetune
from litlora.options.keywords import FinetuneKeywords
from litlora.options.parser import PathLike, parse_options
from litlora.train.callbacks import Callback, Metric, UserFunctions
from litlora.train.result import Result


def finetune_full(
    checkpoint_dir: PathLike | None = None,
    *,
    config: PathLike | None = None,
    callbacks: Iterable[Callback] = (),
    metrics: Iterable[Metric] | Mapping[str, Metric] = (),
    **options: Unpack[FinetuneKeywords],
) -> Result:
    """Train every weight, and return the run's figures. Its `model_dir` is a Hugging Face folder.

    Args:
        checkpoint_dir: A Hugging Face folder or a hub id. A recipe may name it instead.
        config: A YAML recipe.
        callbacks: As for `finetune_lora`.
        metrics: As for `finetune_lora`.
        **options: Those of `litlora finetune_full --help all`, given as for `finetune_lora`.
    """
    return finetune(*parse_options(checkpoint_dir, config, options, method="full"), UserFunctions(callbacks, metrics))
