"""A model whose every weight was trained, as a Hugging Face folder."""

import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from litlora.checkpoint.folder import WeightedCheckpoint
from litlora.checkpoint.shard_writer import LazyTensor, write_shards
from litlora.checkpoint.side_files import write_config
from litlora.model.gpt import GPT


def write_whole_model(folder: Path, model: GPT, checkpoint: WeightedCheckpoint, values: Mapping[str, Tensor]) -> None:
    """In float32, as trained: a short run's updates can be smaller than a 16-bit format's steps.

    `values` is asked for one parameter at a time.
    """
    tensors = list(_trained(model, checkpoint, functools.lru_cache(1)(values.__getitem__)))
    if checkpoint.family.section is not None:  # The rest of a multimodal model, which we never ran
        written = {tensor.name for tensor in tensors} | {checkpoint.stored_module("head") + ".weight"}
        tensors += [
            LazyTensor(name, stored.shape, torch.float32, lambda s=stored: [s.rows(0, s.shape[0]).float()])  # type: ignore[misc]
            for name, stored in checkpoint.tensors.items()
            if name not in written and stored.is_float and stored.shape
        ]
    write_shards(folder, tensors)
    write_config(folder, checkpoint.source, torch.float32, model.config.tied_head, model.config.vocab_size)


def _trained(model: GPT, checkpoint: WeightedCheckpoint, value_of: Callable[[str], Tensor]) -> Iterator[LazyTensor]:
    def pieces(parameter: str, rows: slice, transposed: bool) -> Iterator[Tensor]:
        part = value_of(parameter)[rows]
        yield part.T if transposed else part

    for parameter, shapes in checkpoint.stored_shapes(model):
        first, transposed = 0, checkpoint.is_transposed(model, parameter)
        for name, shape in shapes.items():
            part = functools.partial(pieces, parameter, slice(first, first + shape[0]), transposed)
            yield LazyTensor(name, shape[::-1] if transposed else shape, torch.float32, part)
            first += shape[0]
