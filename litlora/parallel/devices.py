"""Which devices a run gets, and giving their memory back."""

import gc
import os
from dataclasses import dataclass

import torch
import torch.distributed as dist

from litlora.errors import OptionError
from litlora.options.run import Accelerator


@dataclass(frozen=True)
class Devices:
    type: str
    count: int  # On this machine

    @classmethod
    def choose(cls, accelerator: Accelerator, devices: int | str = 1) -> "Devices":
        """Creates no CUDA context, which would take memory from the ranks."""
        present = {"cuda": torch.cuda.device_count(), "mps": torch.mps.device_count()}
        kind = accelerator if accelerator != "auto" else next((name for name in present if present[name]), "cpu")
        count = present.get(kind, 1) if devices in ("auto", -1) else int(devices)
        if dist.is_torchelastic_launched():
            count = _torchrun_count(count)
        if kind == "cpu" and count > (most := max(8, os.cpu_count() or 1)):  # A few more than cores help to try things.
            raise OptionError(f"devices is {count}, but this machine's CPU can run {most} ranks at most. Lower it.")
        if kind != "cpu" and not 0 < count <= present[kind]:
            remedy = "Lower devices" if present[kind] else "Check the driver and that torch was built for it"
            raise OptionError(
                f"devices is {devices}, but torch finds {present[kind]} {kind} device(s) on this machine. "
                f"{remedy}, or use --accelerator cpu."
            )
        return cls(kind, count)


def _torchrun_count(asked: int) -> int:
    started = int(os.environ["LOCAL_WORLD_SIZE"])
    if int(os.environ["WORLD_SIZE"]) != started:
        raise OptionError("torchrun started ranks on several machines, but litlora runs on one. Use --nnodes 1.")
    if asked not in (1, started):
        raise OptionError(f"devices is {asked}, but torchrun started {started} ranks. Make them equal.")
    return started


def release_memory() -> None:
    """Free what an earlier model in this process holds: its reference cycles first, then the allocator's cache."""
    gc.collect()
    torch.cuda.empty_cache()
