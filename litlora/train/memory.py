"""Measuring a rank's memory: the allocator's on a GPU, the process's on a CPU."""

import os
import re
import resource
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from litlora.model.gpt import GPT
from litlora.parallel.shards import local
from litlora.planner.plan import GIB


@dataclass(frozen=True)
class RankMemory:
    rank: int
    weights_gib: float  # The frozen tensors that the rank holds
    steady_gib: float  # Between updates
    peak_gib: float
    reserved_gib: float  # The most that was taken from the system, in use or not


def free_bytes(device: torch.device, ranks: int) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    host = psutil.virtual_memory().available // ranks
    return min(host, torch.mps.recommended_max_memory()) if device.type == "mps" else host


def used_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    return torch.mps.current_allocated_memory() if device.type == "mps" else psutil.Process().memory_info().rss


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


def reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


def measure(model: GPT, device: torch.device, rank: int) -> RankMemory:
    weights = sum(local(parameter).nbytes for parameter in model.parameters() if not parameter.requires_grad)
    steady, peak = used_bytes(device), peak_bytes(device)
    reserved = torch.cuda.max_memory_reserved(device) if device.type == "cuda" else peak
    return RankMemory(rank, weights / GIB, steady / GIB, peak / GIB, reserved / GIB)
