"""Which devices a run gets, and what they can do."""

import os
from dataclasses import dataclass

import torch
import torch.distributed as dist

from litlora.errors import OptionError
from litlora.options.run import Accelerator, Precision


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


def native_precision(device: torch.device) -> Precision:
    """bfloat16 only where there are instructions for it: emulated, it is many times slower than the alternatives."""
    if device.type == "cuda":
        return "bf16-true" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
    if device.type == "mps":
        return "bf16-true" if torch.backends.mps.is_macos_or_newer(14, 0) else "16-mixed"
    capabilities = torch.cpu.get_capabilities()
    return "bf16-true" if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else "32-true"
