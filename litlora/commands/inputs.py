"""The stages that come before any weights load, so that bad input fails in seconds."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from litlora.checkpoint.folder import Checkpoint, WeightedCheckpoint
from litlora.checkpoint.storage import require_one_format
from litlora.checkpoint.tokenizer import Tokenizer
from litlora.data.prepare import PreparedData, prepare
from litlora.errors import OptionError
from litlora.options.run import FinetuneOptions


@dataclass(frozen=True)
class Inputs:
    checkpoint: Checkpoint
    data: PreparedData
    weights: Callable[[], WeightedCheckpoint]  # Downloads and checks them, the first time that it is called


def read_inputs(options: FinetuneOptions, rows: object | None) -> Inputs:
    checkpoint = Checkpoint.open(options.checkpoint_dir, options.access_token)
    require_one_format(checkpoint.source.name, checkpoint.scheme, options.quantize, options.matmul)
    config = checkpoint.config
    if (options.lora_layers or 0) > config.layers:
        raise OptionError(f"lora_layers is {options.lora_layers}, but the model has {config.layers} blocks. Lower it.")
    weights = functools.cache(lambda: checkpoint.with_weights(options.access_token))
    data = prepare(
        options.data,
        Tokenizer.from_folder(checkpoint.source.folder),
        max_seq_length=options.train.max_seq_length or config.context,
        seed=options.seed,
        rows=rows,
        access_token=options.access_token,
        read_embedding=lambda ids: weights().embedding_rows(ids),
    )
    checkpoint.require_token(max(int(split.tokens.max()) for split in (data.train, data.val) if split is not None))
    return Inputs(checkpoint, data, weights)
