"""The tensors of a merged model, each computed from the files a few rows at a time."""

import zlib
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from litlora.checkpoint.folder import WeightedCheckpoint
from litlora.checkpoint.quantised.scheme import UNREAD_PIECES
from litlora.checkpoint.storage import Weight
from litlora.checkpoint.tensors import DTYPES, StoredTensor
from litlora.checkpoint.write import LazyTensor, copied, row_spans, transposed, with_stacked_experts
from litlora.errors import CheckpointError
from litlora.export.changes import Changes
from litlora.model.config import Dtypes, LoRAConfig


class Merge:
    def __init__(
        self, checkpoint: WeightedCheckpoint, changes: Changes, quantize: str | None, dtype: torch.dtype
    ) -> None:
        """With `quantize`, the blocks' weights are those that it gave the run. Nothing is quantised after merging."""
        self._checkpoint, self._scale, self._rounded = checkpoint, changes.scale, checkpoint.rounded_weights(quantize)
        self._embedding, self._head = (f"{checkpoint.stored_module(name)}.weight" for name in ("embedding", "head"))
        stored_name = checkpoint.stored_name
        self._modules = {stored_name(f"{module}.weight"): change for module, change in changes.modules.items()}
        self._rows = {stored_name(f"{module}.weight"): rows for module, rows in changes.rows.items()}
        if checkpoint.config.tied_head and self._embedding in self._rows:
            self._rows[self._head] = self._rows[self._embedding]
        self.dtype = dtype
        self.tied_head = checkpoint.config.tied_head and self._head not in self._modules
        self.vocab_size = max([checkpoint.config.vocab_size, *(max(rows) + 1 for rows in self._rows.values())])

    def tensors(self) -> list[LazyTensor]:
        checkpoint, tensors = self._checkpoint, {}
        model = checkpoint.empty_model(LoRAConfig(), Dtypes())
        stacks = dict(checkpoint.stored_parameters(model))
        for parameter, names in checkpoint.stored_shapes(model):
            for name, weight in zip(names, stacks[parameter], strict=True):
                if not parameter.endswith((".weight", ".bias")):  # Such as decay rates, which may be stored wider
                    tensors[name] = copied(name, weight)
                    continue
                merged = self._merged(name, self._rounded.get(weight.name, weight))
                tensors[name] = transposed(merged) if checkpoint.is_transposed(model, parameter) else merged
        if checkpoint.config.tied_head and not self.tied_head:
            tensors[self._head] = self._merged(self._head, checkpoint.tensors[self._embedding])
        for name, other in checkpoint.tensors.items():  # Such as a vision tower
            if name not in tensors and name != self._head and not (checkpoint.scheme and UNREAD_PIECES.fullmatch(name)):
                tensors[name] = copied(name, other) if isinstance(other, StoredTensor) else self._merged(name, other)
        return with_stacked_experts(tensors.values(), checkpoint)

    def _merged(self, name: str, weight: Weight) -> LazyTensor:
        shape = (self.vocab_size, weight.shape[1]) if name in (self._embedding, self._head) else weight.shape
        return LazyTensor(name, shape, self.dtype, partial(self._pieces, name, weight, shape[0]))

    def _pieces(self, name: str, weight: Weight, count: int) -> Iterator[Tensor]:
        change, trained_rows = self._modules.get(name), self._rows.get(name, {})
        factors, is_trained = change and change.factors(), change or name in self._checkpoint.changed
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        for start, stop in row_spans(count, weight.shape):
            rows = weight.rows(min(start, weight.shape[0]), min(stop, weight.shape[0]))
            if new := stop - start - len(rows):
                rows = torch.cat([rows, rows.new_zeros(new, *rows.shape[1:])])
            if tokens := [token for token in trained_rows if start <= token < stop]:
                values = torch.stack([trained_rows[token] for token in tokens]).float()
                rows = rows.float().index_copy(0, torch.tensor(tokens) - start, values)
            if change and factors:
                rows = torch.addmm(rows.float(), factors[1][start:stop], factors[0], alpha=self._scale)
                if change.magnitude:
                    rows = F.normalize(rows, dim=1) * change.magnitude.rows(start, stop)[:, None]
            if is_trained:
                rows = round_stochastically(rows.float(), self.dtype, generator)
            if (is_trained or rows.dtype != self.dtype) and not (rows := rows.to(self.dtype)).isfinite().all():
                raise CheckpointError(
                    f"{name} has values that are not finite in {self.dtype}. Merge with --precision 32-true, "
                    "and if that fails too, use an earlier checkpoint of the run."
                )
            yield rows


def stored_dtype(checkpoint: WeightedCheckpoint) -> torch.dtype:
    dtype = DTYPES[checkpoint.tensors[checkpoint.stored_module("embedding") + ".weight"].dtype]
    return dtype if dtype.itemsize == 2 else torch.float32


def round_stochastically(values: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Stochastic rounding: to one of the two neighbours in `dtype`, the nearer one more often.

    A base weight is a value of `dtype` already, so rounding to the nearest would undo every change of under half the
    gap between neighbours, which in bfloat16 is much of what a short run learns. This keeps each change on average.
    """
    dropped = int(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps)  # 2 to the number of dropped bits
    if dropped == 1:
        return values
    noise = torch.randint(dropped, values.shape, dtype=torch.int32, generator=generator)
    return noise.add_(values.view(torch.int32)).bitwise_and_(-dropped).view(torch.float32).to(dtype)
