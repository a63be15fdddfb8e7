"""Recording work on a batch as a CUDA graph, whose replay saves the host thousands of kernel launches."""

import contextlib
import functools
import gc
from collections.abc import Callable, Hashable, Iterator

import torch

from litlora.batch import Batch


class CudaGraphs:
    """Calls `run_batch` through one graph per batch shape, captured when the shape first occurs.

    `run_batch` must leave its results in tensors that outlive it. All graphs share one pool of memory. The `largest`
    batch is captured first, so that later graphs reuse the memory that it frees, and the pool does not grow.

    `run_rest` goes on where `run_batch` stopped, as a backward pass does. `resume` replays its own graph.
    """

    def __init__(
        self,
        run_batch: Callable[[Batch], None],
        device: torch.device,
        largest: Batch | None = None,
        run_rest: Callable[[Batch], None] | None = None,
    ) -> None:
        self._run_batch, self._run_rest, self._device, self._largest = run_batch, run_rest, device, largest
        self._graphs: dict[Hashable, tuple[list[torch.cuda.CUDAGraph], Batch]] = {}
        self._rest: list[torch.cuda.CUDAGraph] = []
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, batch: Batch) -> None:
        """`batch` is on the host, and is copied into the graph's static inputs."""
        (graph, *self._rest), inputs = self._graphs[self.capture(batch)]
        inputs.refill(batch)
        graph.replay()

    def resume(self) -> None:
        """Finish the latest batch. No other may have come between, since it would reuse the same memory."""
        while self._rest:
            self._rest.pop().replay()

    def capture(self, batch: Batch) -> Hashable:
        """Unless its shape, which is returned, has been captured before."""
        for new in [batch] if self._graphs or self._largest is None else [self._largest, batch]:
            shape = (new.longest, *((name, len(tensor)) for name, tensor in new.tensors().items()))
            if shape not in self._graphs:
                graph, inputs = self._capture(new.to(self._device))
                rest = [] if self._run_rest is None else [self._capture(inputs, self._run_rest)[0]]
                self._graphs[shape] = [graph, *rest], inputs
        return shape

    def release(self) -> None:
        """Give the pool's memory back. Shapes are captured again as they occur."""
        if self._graphs:
            self._graphs, self._pool = {}, torch.cuda.graph_pool_handle()
            torch.cuda.empty_cache()

    def _capture(self, inputs: Batch, run: Callable[[Batch], None] | None = None) -> tuple[torch.cuda.CUDAGraph, Batch]:
        graph, failure = torch.cuda.CUDAGraph(), None
        # Two things would break a capture: a recompile, which times kernels, and NCCL's watchdog thread, which polls
        # events. The stance prevents the first, and "thread_local" allows the second.
        try:
            with (
                torch.compiler.set_stance("eager_on_recompile"),
                _gc_paused(),
                torch.cuda.stream(torch.cuda.current_stream(self._device)),  # A failed capture may not put it back.
                torch.cuda.graph(graph, self._pool, _capture_stream(self._device), capture_error_mode="thread_local"),
            ):
                try:
                    (run or self._run_batch)(inputs)
                except Exception as error:
                    failure = error
        except RuntimeError as error:  # The capture was invalidated, and this error does not say why.
            self._recover()
            failure = failure or error
        finally:
            # cuBLAS took its workspace from this pool, also if the capture then ran out of memory. A graph of another
            # pool would go on using it after this one is gone.
            torch._C._cuda_clearCublasWorkspaces()
        if failure is None:
            return graph, inputs
        try:
            raise failure
        finally:
            del failure  # Its traceback refers to this frame, and the cycle would keep the micro-batch's memory.

    def _recover(self) -> None:
        """After a failed capture, torch 2.11 leaves its allocator and its random generator in capture mode."""
        with contextlib.suppress(RuntimeError):  # Later releases have ended it themselves.
            torch._C._cuda_endAllocateToPool(self._device.index, self._pool)
            torch._C._cuda_releasePool(self._device.index, self._pool)
            with torch.cuda.graph(torch.cuda.CUDAGraph(), None, _capture_stream(self._device), "thread_local"):
                torch.zeros(1, device=self._device)
        self._graphs, self._pool = {}, torch.cuda.graph_pool_handle()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Torch's default capture stream stays on the device of the process's first capture."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _gc_paused() -> Iterator[None]:
    """An old graph that is destroyed during a capture breaks it."""
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()
