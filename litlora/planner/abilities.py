"""What a device can do, and the refusal of options that it can't honour."""

import os
import shutil

import torch

from litlora.errors import OptionError
from litlora.ops.triton_support import triton_works
from litlora.options.run import FinetuneOptions, Precision

TRITON_NEEDS = "Triton with a C compiler and Python's headers"


def native_precision(device: torch.device) -> Precision:
    """bfloat16 only where there are instructions for it: emulated, it is many times slower than the alternatives."""
    if device.type == "cuda":
        return "bf16-true" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
    if device.type == "mps":
        return "bf16-true" if torch.backends.mps.is_macos_or_newer(14, 0) else "16-mixed"
    capabilities = torch.cpu.get_capabilities()
    return "bf16-true" if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else "32-true"


def can_compile(device: torch.device) -> bool:
    if device.type == "cpu":
        return shutil.which(os.environ.get("CXX", "c++")) is not None
    return device.type == "cuda" and triton_works()


def require_abilities(
    options: FinetuneOptions, precision: Precision, device: torch.device, present: bool = True
) -> None:
    """A device that is not `present` is taken to be a recent one of its type."""
    if options.compile is True and not (can_compile(device) if present else device.type != "mps"):
        raise OptionError(f"compile needs a C++ compiler on a CPU, or on a CUDA GPU {TRITON_NEEDS}. Set it to auto.")
    if device.type == "cpu":  # It runs any dtype, and the reference of the 8-bit arithmetic, if slowly.
        return
    if present and precision.startswith("bf16") and native_precision(device) != "bf16-true":
        raise OptionError(f"precision is {precision}, but this GPU has no bfloat16. Use 16-mixed, or leave it unset.")
    if options.matmul != "exact":
        needed = {"int8": (8, 0), "fp8": (8, 9)}[options.matmul]
        capable = device.type == "cuda" and (
            not present or (torch.cuda.get_device_capability(device) >= needed and triton_works())
        )
        if not capable or precision == "32-true":
            raise OptionError(
                f"matmul {options.matmul} needs a 16-bit precision, a CUDA GPU of compute capability "
                f"{needed[0]}.{needed[1]} or later, and {TRITON_NEEDS}. Use --matmul exact here."
            )
