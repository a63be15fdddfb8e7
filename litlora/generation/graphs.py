"""Decoding steps as CUDA graphs. Run eagerly, a step mostly waits for Python to launch its kernels."""

import functools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from litlora.batch import Batch
from litlora.model.adapted import Model
from litlora.model.cache import Cache
from litlora.model.fast_paths import failure_reason
from litlora.model.graphs import CudaGraphs
from litlora.ops.kernels import uses

_CHECKED_STEPS = 2  # The second has other inputs than the capture had, so it shows a value that was frozen into it.
_TOLERANCE = 0.02  # Of a replay's logits, relative to the norm of the eager ones

_failed: weakref.WeakSet[Model] = weakref.WeakSet()  # Models whose graph failed. None is tried or reported again


def can_graph(model: Model, device: torch.device) -> bool:
    # Without their Triton kernels, the host waits to learn which experts have tokens.
    return device.type == "cuda" and (not model.config.experts or uses("experts_triton", device))


def padded_size(count: int) -> int:
    """The batch sizes that get a graph: 1, 2, 4 and the multiples of 8."""
    return 8 * math.ceil(count / 8) if count > 4 else 1 << (count - 1).bit_length()


class DecodeGraphs:
    """One graph for each batch size. Its first steps also run eagerly, as a check."""

    def __init__(
        self,
        model: Model,
        run: Callable[[Batch], Tensor],
        caches: Sequence[Cache],
        device: torch.device,
        say: Callable[[str], None],
    ) -> None:
        self._model, self._run, self._caches, self._device, self._say = model, run, caches, device, say
        self._decoder = getattr(model, "decoder", model)  # A run that samples wraps it anew for each step.
        self.clear()

    @property
    def work(self) -> bool:
        """After `unload`, a replay would read freed memory."""
        return self._decoder not in _failed and not self._model.norm.weight.is_meta

    def clear(self) -> None:
        self._logits: dict[int, Tensor] = {}  # By batch size, where a replay leaves its result
        self._checked = Counter[int]()
        self._graphs = CudaGraphs(functools.partial(_record, self._run, self._logits), self._device)

    def size_for(self, count: int) -> int:
        """As a batch's sequences end, padding it to a size that has a graph costs less than capturing another."""
        return min((size for size in self._checked if count <= size < 2 * count), default=padded_size(count))

    def __call__(self, batch: Batch) -> Tensor:
        """The logits, which the next call overwrites. `batch` is on the host."""
        size = len(batch.tokens)
        if self._checked[size] == _CHECKED_STEPS:
            self._graphs(batch)
            return self._logits[size]
        # A repeated step writes the same keys again, but would advance a recurrent state twice.
        states = [store[:size] for cache in self._caches if not cache.rewinds for store in cache.stores]
        before = [state.clone() for state in states]

        def rewind() -> None:
            for state, saved in zip(states, before, strict=True):
                state.copy_(saved)

        expected = self._run(batch.to(self._device))  # Also loads the kernels, which a capture can't.
        rewind()
        failure = self._check(batch, expected)
        if failure is None:
            self._checked[size] += 1
            return expected
        self._say(f"Generating without CUDA graphs, because {failure}.")
        _failed.add(self._decoder)
        self.clear()
        rewind()
        return self._run(batch.to(self._device))  # Again, as the replay may have written wrong keys.

    def _check(self, batch: Batch, expected: Tensor) -> str | None:
        try:
            self._graphs(batch)
        except RuntimeError as error:  # Among others, from too little memory for the graph's pool
            return failure_reason(error.__context__ or error)  # The end of a broken capture raises an error of its own.
        finite = expected.isfinite().all(1)  # A sequence that has overflowed is not the graph's fault.
        replayed, eager = self._logits[len(expected)][finite].float(), expected[finite].float()
        drift = (replayed - eager).norm() / eager.norm()
        if drift <= _TOLERANCE or not len(eager):
            return None
        return f"a replay's logits differed from the eager ones by {float(drift):.1%}"


def _record(run: Callable[[Batch], Tensor], logits: dict[int, Tensor], batch: Batch) -> None:
    with torch.compiler.set_stance("force_eager"):  # A capture would otherwise take what training has compiled.
        logits[len(batch.tokens)] = run(replace(batch, masks={}))
