"""The values that codes stand for. Each table is made on the CPU, so that every device holds the same one."""

import functools

import torch
from torch import Tensor

# Quantiles of the normal distribution, from appendix E of the QLoRA paper.
_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip


@functools.cache
def code_values(values: str, device: torch.device) -> Tensor:  # (codes,), float32
    if values == "fp8":  # Looked up, because MPS and GPUs before Ada can't convert float8.
        return torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().to(device)
    return (torch.tensor(_NF4) if values == "nf4" else torch.arange(256)).to(device, torch.float32)


@functools.cache
def byte_values(values: str, bits: int, device: torch.device) -> Tensor:  # (256, codes in a byte), float32
    codes = torch.arange(256)[:, None] >> torch.arange(0, 8, bits) & (2**bits - 1)
    return code_values(values, device)[codes.to(device)]


@functools.cache
def scale_levels(device: torch.device) -> Tensor:  # (256,), float32, rising
    """QLoRA's 8-bit levels for scales: 64 even steps in the decade below 1, and half as many in each lower one."""
    steps = [(torch.arange(2**k, dtype=torch.float64) + 0.5) / 2**k for k in range(7)]
    positive = torch.cat([(0.1 + 0.9 * step) * 10.0 ** (k - 6) for k, step in enumerate(steps)]).float()
    return torch.cat([-positive.flip(0), torch.zeros(1), positive, torch.ones(1)]).to(device)
