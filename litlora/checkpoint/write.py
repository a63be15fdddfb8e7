"""Writing safetensors files and fully fine-tuned models.

Shards are streamed a few rows at a time, which the library's own writer can't do.
"""

import contextlib
import functools
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm

from litlora.checkpoint.experts import OF_ONE_EXPERT
from litlora.checkpoint.folder import READ_ELEMENTS, WeightedCheckpoint
from litlora.checkpoint.side_files import write_config
from litlora.checkpoint.tensors import DTYPE_NAMES, DTYPES
from litlora.files import write_json
from litlora.model.gpt import GPT

_SHARD_BYTES = 5 * 10**9


@dataclass(frozen=True)
class LazyTensor:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    pieces: Callable[[], Iterable[Tensor]]  # Its rows in order, in its dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def copied(name: str, weight: Any, dtype: torch.dtype | None = None) -> LazyTensor:
    """A tensor of a checkpoint, in its own dtype unless one is given."""
    own = dtype or DTYPES[weight.dtype]

    def pieces() -> Iterator[Tensor]:
        if not weight.shape:
            return iter([weight.read().to(own)])
        return (weight.rows(start, stop).to(own) for start, stop in row_spans(weight.shape[0], weight.shape))

    return LazyTensor(name, weight.shape, own, pieces)


def row_spans(count: int, shape: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    step = max(1, READ_ELEMENTS // max(1, math.prod(shape[1:])))
    return ((start, min(start + step, count)) for start in range(0, count, step))


def transposed(tensor: LazyTensor) -> LazyTensor:
    """For one of GPT-2's weights or one expert's, which are small enough to hold at once."""
    return LazyTensor(tensor.name, tensor.shape[::-1], tensor.dtype, lambda: [torch.cat(list(tensor.pieces())).T])


def with_stacked_experts(tensors: Iterable[LazyTensor], checkpoint: WeightedCheckpoint) -> list[LazyTensor]:
    """Those whose gate and up projections are one module, as Transformers holds them."""
    found: list[LazyTensor] = []
    stacks: dict[str, dict[int, LazyTensor]] = defaultdict(dict)
    for tensor in tensors:
        match = OF_ONE_EXPERT.fullmatch(tensor.name)
        if match and f"{match['experts']}.0.gate_up_proj.weight" in checkpoint.tensors:
            name = f"{match['experts']}.{match['projection']}{'_bias' if match['kind'] == 'bias' else ''}"
            is_transposed = checkpoint.is_transposed_expert(tensor.name)
            stacks[name][int(match["expert"])] = transposed(tensor) if is_transposed else tensor
        else:
            found.append(tensor)
    return found + [_stack(name, [experts[e] for e in sorted(experts)]) for name, experts in stacks.items()]


def _stack(name: str, experts: Sequence[LazyTensor]) -> LazyTensor:
    shape = (len(experts), *experts[0].shape)
    return LazyTensor(name, shape, experts[0].dtype, lambda: (piece for own in experts for piece in own.pieces()))


def save_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    """With the mode of any new file there. The library's writer gives it 0600, which shuts out a server's user."""
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, metadata)
    with contextlib.suppress(OSError):  # Some mounts have one mode for all files.
        path.chmod(mode)


def write_shards(folder: Path, tensors: Sequence[LazyTensor], shard_bytes: int = _SHARD_BYTES) -> None:
    """Named as Transformers names them, with an index if there are several."""
    shards: list[list[LazyTensor]] = [[]]
    room = shard_bytes
    for tensor in tensors:
        if shards[-1] and tensor.nbytes > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(tensor)
        room -= tensor.nbytes
    total, count = sum(tensor.nbytes for tensor in tensors), len(shards)
    files = {f"model-{number:05d}-of-{count:05d}.safetensors": shard for number, shard in enumerate(shards, 1)}
    if count == 1:
        files = {"model.safetensors": shards[0]}
    else:
        weight_map = {tensor.name: name for name, shard in files.items() for tensor in shard}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        write_json(folder / "model.safetensors.index.json", index)

    with tqdm(desc="Writing", total=total, unit="B", unit_scale=True, leave=False, delay=1, disable=None) as bar:
        for name, shard in files.items():
            shard.sort(key=lambda tensor: -tensor.dtype.itemsize)  # So that each starts at a multiple of its item size.
            with (folder / name).open("wb") as file:
                file.write(_header(shard))
                for piece in (piece for tensor in shard for piece in tensor.pieces()):
                    bar.update(file.write(piece.contiguous().view(-1).view(torch.uint8).numpy().data))


def _header(tensors: Sequence[LazyTensor]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for tensor in tensors:
        span = [start, start + tensor.nbytes]
        entries[tensor.name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
        start = span[1]
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def write_whole_model(folder: Path, model: GPT, checkpoint: WeightedCheckpoint, values: Mapping[str, Tensor]) -> None:
    """Write a fully fine-tuned model as a Hugging Face folder, reading one parameter of `values` at a time.

    It stays in float32, since rounding to 16 bits could undo what a short run has learned.
    """
    tensors = list(_trained(model, checkpoint, functools.lru_cache(1)(values.__getitem__)))
    if checkpoint.family.unloaded:  # Such as the rest of a multimodal model, which we never ran
        written = {tensor.name for tensor in tensors} | {checkpoint.stored_module("head") + ".weight"}
        rest = {name: stored for name, stored in checkpoint.tensors.items() if name not in written}
        tensors += [copied(name, stored, torch.float32 if stored.is_float else None) for name, stored in rest.items()]
    write_shards(folder, with_stacked_experts(tensors, checkpoint))
    write_config(folder, checkpoint.source, torch.float32, model.config.tied_head, model.config.vocab_size)


def _trained(model: GPT, checkpoint: WeightedCheckpoint, value_of: Callable[[str], Tensor]) -> Iterator[LazyTensor]:
    def pieces(parameter: str, rows: slice) -> Iterator[Tensor]:
        yield value_of(parameter)[rows]

    for parameter, shapes in checkpoint.stored_shapes(model):
        if not model.get_parameter(parameter).requires_grad:  # What Transformers holds as a buffer
            yield from (copied(name, checkpoint.tensors[name], torch.float32) for name in shapes)
            continue
        first = 0
        for name, shape in shapes.items():
            rows = functools.partial(pieces, parameter, slice(first, first + shape[0]))
            tensor = LazyTensor(name, shape, torch.float32, rows)
            yield transposed(tensor) if checkpoint.is_transposed(model, parameter) else tensor
            first += shape[0]
