"""The memory and the precisions of the devices, whether they are here or only described by options."""

import contextlib
import math
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil
import torch

from litlora.errors import OptionError
from litlora.model.fast_paths import FastPaths
from litlora.model.gpt import GPT
from litlora.options.run import FinetuneOptions, Precision
from litlora.parallel.devices import Devices
from litlora.planner.cards import assumed_speeds
from litlora.planner.speeds import Speeds

GIB = 2**30
_CONTROL_GROUPS, _OWN_GROUP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_LATE_CUDA_BYTES = 3 * GIB // 4  # Kernels that load on first use and NCCL's buffers, which the allocator never sees


@dataclass(frozen=True, order=True)
class Hardware:
    """One rank's device. `min` of several gives the one with the least memory."""

    limit_bytes: float  # A rank's peak must stay under this.
    used_bytes: int  # In use before the run, which counts towards the peak
    host_bytes: float  # A rank's share of the free CPU memory
    device_type: str
    ranks: int
    nodes: int
    fast_paths: frozenset[str]  # The names of those that can be used
    speeds: Speeds | None = field(default=None, compare=False)  # If they were measured, or are those of a named card

    def speeds_for(self, dtype: torch.dtype) -> Speeds:
        return self.speeds or assumed_speeds(self.device_type, self.limit_bytes, dtype, self.nodes)

    @classmethod
    def present(
        cls, device: torch.device, devices: Devices, fast_paths: FastPaths, memory_limit: float | None
    ) -> "Hardware":
        """This rank's device, as it is now."""
        used = used_bytes(device)
        limit = used + free_bytes(device, devices.count) - (_LATE_CUDA_BYTES if device.type == "cuda" else 0)
        return cls(
            limit_bytes=limit if memory_limit is None else min(limit, memory_limit * GIB),
            used_bytes=used,
            host_bytes=free_bytes(torch.device("cpu"), devices.count),
            device_type=device.type,
            ranks=devices.ranks,
            nodes=devices.nodes,
            fast_paths=fast_paths.used,
        )

    @classmethod
    def described(cls, devices: Devices, model: GPT, limit_bytes: float) -> "Hardware":
        """A recent device of that type and memory, in a host that is large enough."""
        return cls(
            limit_bytes=limit_bytes,
            used_bytes=used_bytes(torch.device("cpu")) if devices.type == "cpu" else 0,
            host_bytes=math.inf,
            device_type=devices.type,
            ranks=devices.ranks,
            nodes=devices.nodes,
            fast_paths=FastPaths.assumed(model, devices.type).used,
        )

    @classmethod
    def at_best(cls, devices: Devices, model: GPT, memory_limit: float | None) -> "Hardware":
        """The most that the ranks will find. Asking a GPU for its free memory would leave a CUDA context on it."""
        host = free_bytes(torch.device("cpu"), devices.count)
        used = used_bytes(torch.device("cpu")) if devices.type == "cpu" and devices.count == 1 else 0
        total = torch.cuda.get_device_properties(0).total_memory if devices.type == "cuda" else used + host
        limit = min(total, (memory_limit or math.inf) * GIB)
        return replace(cls.described(devices, model, limit), used_bytes=used, host_bytes=host)


def free_bytes(device: torch.device, local_ranks: int) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    host = _free_host_bytes() // local_ranks
    return min(host, torch.mps.recommended_max_memory()) if device.type == "mps" else host


def used_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    return torch.mps.current_allocated_memory() if device.type == "mps" else psutil.Process().memory_info().rss


def native_precision(device: torch.device) -> Precision:
    """bfloat16 only where there are instructions for it: emulated, it is many times slower than the alternatives."""
    if device.type == "cuda":
        return "bf16-true" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
    if device.type == "mps":
        return "bf16-true" if torch.backends.mps.is_macos_or_newer(14, 0) else "16-mixed"
    capabilities = torch.cpu.get_capabilities()
    return "bf16-true" if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else "32-true"


def require_precision(precision: Precision, device: torch.device) -> None:
    """A CPU runs any dtype, if slowly."""
    if device.type != "cpu" and precision.startswith("bf16") and native_precision(device) != "bf16-true":
        raise OptionError(f"precision is {precision}, but this GPU has no bfloat16. Use 16-mixed, or leave it unset.")


def named_fast_paths(options: FinetuneOptions) -> list[str]:
    """Those that the options set to true. The model's dtypes already imply the others that a user can ask for."""
    return [name for name in ("compile", "cuda_graphs") if getattr(options, name) is True]


def _free_host_bytes() -> int:
    """A container or a SLURM job sees the whole machine's memory, but is killed at its control group's limit."""
    free = psutil.virtual_memory().available
    for path in re.findall(r"^0::/(.*)", _OWN_GROUP.read_text(), re.MULTILINE) if _OWN_GROUP.exists() else ():
        for group in (_CONTROL_GROUPS / part for part in (Path(path), *Path(path).parents)):
            with contextlib.suppress(OSError, ValueError):  # No limit shows as no file, or as "max".
                held = re.findall(r"^(?:anon|shmem) (\d+)", (group / "memory.stat").read_text(), re.MULTILINE)
                free = min(free, int((group / "memory.max").read_text()) - sum(map(int, held)))
    return free
