"""Measuring a rank's memory: the allocator's on a GPU, the process's on a CPU."""

import contextlib
import ctypes
import math
import os
import re
import resource
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from litlora.model.fast_paths import failure_reason
from litlora.model.gpt import GPT
from litlora.parallel.fsdp import reshard
from litlora.parallel.shards import local
from litlora.planner.hardware import GIB, used_bytes

_PROBED_BYTES, _CPU = 2**21, torch.device("cpu")
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)  # Only glibc has it.
_TRIMMED_ABOVE = 1.04  # Times the predicted peak. The planner's reserve is larger than this margin.


@dataclass(frozen=True)
class RankMemory:
    rank: int
    weights_gib: float  # The frozen tensors that the rank holds
    steady_gib: float  # Between steps
    peak_gib: float
    reserved_gib: float  # The most that was taken from the system, in use or not


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":  # It keeps no peak, but its allocator holds on to what it once needed.
        return torch.mps.driver_allocated_memory()
    if sys.platform == "linux":  # Here getrusage starts from the peak of the process that started this one.
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def limit_kernel_caches() -> None:
    """oneDNN keeps 1,024 CPU kernels in each of two caches, a GiB in all, for shapes that packing rarely repeats."""
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "256")


@contextlib.contextmanager
def configure_allocator(
    limit_gib: float | None, device: torch.device, say: Callable[[str], None] = lambda line: None
) -> Iterator[None]:
    """Cap CUDA's allocator at the limit, and turn on expandable segments against fragmentation."""
    if device.type != "cuda":
        yield
        return
    before, total = torch.cuda.get_per_process_memory_fraction(device), torch.cuda.mem_get_info(device)[1]
    torch.cuda.set_per_process_memory_fraction(min(before, (limit_gib or math.inf) * GIB / total), device)
    try:
        with _expandable_segments(device, say):
            yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device)


@contextlib.contextmanager
def _expandable_segments(device: torch.device, say: Callable[[str], None]) -> Iterator[None]:
    """They need the driver's virtual memory calls, which some virtual GPUs lack. The user's own settings stand."""
    configure = torch._C._accelerator_setAllocatorSettings  # The public way works only before CUDA starts.
    if torch.cuda.get_allocator_backend() != "native":
        yield
        return
    given = torch.cuda.memory._snapshot(device)["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"]
    if "expandable_segments" in given:
        yield
        return

    def switch(on: bool) -> None:  # Each call resets what it does not name.
        configure(",".join(filter(None, [given, f"expandable_segments:{on}"])))

    try:
        switch(True)
        try:
            torch.cuda.empty_cache()
            torch.zeros(_PROBED_BYTES, dtype=torch.uint8, device=device)
        except RuntimeError as error:
            switch(False)
            say(f"Using fixed segments of GPU memory in place of expandable_segments, because {failure_reason(error)}.")
        yield
    finally:
        switch(False)
        configure(given)  # Or the next run would take that for a setting of the user's.


class HeapTrimmer:
    """Keeps a CPU's process near its predicted peak, by giving the gaps in its heap back to the system.

    Temporaries leave gaps between the activations that are kept, and later tensors often don't fit into them. How much
    that adds differs with the model and grows as the sizes of micro-batches change, so no constant predicts it.
    Trimming costs page faults, so it waits until the next block could exceed the prediction.
    """

    def __init__(self, model: GPT) -> None:
        self._ceiling, self._growth, self._last = math.inf, 0.0, math.inf
        for module in (*model.blocks, model.head):
            module.register_forward_pre_hook(self._before_forward)

    def set_limits(self, predicted_gib: float, block_bytes: float) -> None:
        self._ceiling, self._growth = _TRIMMED_ABOVE * predicted_gib * GIB, block_bytes

    def _before_forward(self, module: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
        self._trim_if_due()
        if inputs[0].requires_grad:
            inputs[0].register_hook(self._trim_if_due)

    def _trim_if_due(self, *_: object) -> None:
        used = used_bytes(_CPU)
        self._growth = max(self._growth, used - self._last)
        if used + self._growth > self._ceiling:
            _malloc_trim(0)
            used = used_bytes(_CPU)
        self._last = used


def reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    with contextlib.suppress(OSError):  # Only Linux can forget a process's peak.
        Path("/proc/self/clear_refs").write_text("5")


def measure(model: GPT, device: torch.device, rank: int) -> RankMemory:
    reshard(model)  # FSDP's frozen root may have stayed unsharded.
    frozen = [local(parameter) for parameter in model.parameters() if not parameter.requires_grad]
    weights = sum(tensor.nbytes for tensor in frozen if tensor.device.type == device.type)
    steady, peak = used_bytes(device), peak_bytes(device)
    reserved = torch.cuda.max_memory_reserved(device) if device.type == "cuda" else peak
    return RankMemory(rank, weights / GIB, steady / GIB, peak / GIB, reserved / GIB)
