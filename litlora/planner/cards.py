"""The GPUs that `plan --gpu` knows. tutorials/memory.md has the sources of these figures."""

import re
from dataclasses import dataclass

import torch

from litlora.errors import OptionError
from litlora.planner.speeds import ASSUMED_CPU, Speeds

# What NCCL's own model of a machine expects of a link, in GB/s each way. An A100 has 12 NVLinks, and an H100 18.
_PCIE_3, _PCIE_4, _PCIE_5, _NVLINK_3, _NVLINK_4 = 12, 24, 48, 12 * 20, 18 * 20.6
NETWORK, _NETWORK = "100 Gbit/s", 12  # Between machines
_SHARE_OF_PEAK = 0.7  # An 8B model's matmuls reach this on an H100. It is taken for memory bandwidth too.
_CUDA_OWN_MIB = 1024  # The context, its kernels and NCCL's buffers
_LAUNCHES, _COLLECTIVES = 2e5, 3e4  # A second, assumed


@dataclass(frozen=True)
class Card:
    name: str
    memory_mib: int
    capability: tuple[int, int]
    tflops_16: float  # Dense, with float32 accumulation
    tflops_32: float  # Without TF32, which litlora leaves off
    memory_gb_s: float
    pcie_gb_s: float
    nvlink_gb_s: float = 0

    @property
    def usable_bytes(self) -> int:
        return (self.memory_mib - _CUDA_OWN_MIB) * 2**20

    @property
    def link(self) -> str:
        return f"NVLink at {self.nvlink_gb_s:.0f} GB/s" if self.nvlink_gb_s else f"PCIe at {self.pcie_gb_s} GB/s"

    def speeds(self, dtype: torch.dtype, nodes: int = 1) -> Speeds:
        memory, link = _SHARE_OF_PEAK * self.memory_gb_s * 1e9, (self.nvlink_gb_s or self.pcie_gb_s) * 1e9
        return Speeds(
            flops=_SHARE_OF_PEAK * (self.tflops_32 if dtype == torch.float32 else self.tflops_16) * 1e12,
            weights=memory,
            memory=memory,
            host_ops=_LAUNCHES,
            offload=self.pcie_gb_s * 1e9,
            link=link,
            network=link if nodes == 1 else min(link, _NETWORK * 1e9),
            collectives=_COLLECTIVES,
        )


CARDS = (
    Card("t4", 15360, (7, 5), 65, 8.1, 300, _PCIE_3),
    Card("rtx4080", 16376, (8, 9), 97, 48.7, 717, _PCIE_4),
    Card("a10g", 23028, (8, 6), 70, 35, 600, _PCIE_4),
    Card("l4", 23034, (8, 9), 121, 30.3, 300, _PCIE_4),
    Card("rtx3090", 24576, (8, 6), 71, 35.6, 936, _PCIE_4),
    Card("rtx4090", 24564, (8, 9), 165.2, 82.6, 1008, _PCIE_4),
    Card("rtx5090", 32607, (12, 0), 209.5, 105, 1792, _PCIE_5),
    Card("l40s", 46068, (8, 9), 362, 91.6, 864, _PCIE_4),
    Card("a100-40gb", 40960, (8, 0), 312, 19.5, 1555, _PCIE_4, _NVLINK_3),
    Card("a100", 81920, (8, 0), 312, 19.5, 2039, _PCIE_4, _NVLINK_3),
    Card("h100", 81559, (9, 0), 989, 67, 3350, _PCIE_5, _NVLINK_4),
    Card("h200", 143771, (9, 0), 989, 67, 4800, _PCIE_5, _NVLINK_4),
)


def named_card(name: str) -> Card:
    """Case, spaces, hyphens and the maker's words don't count, so `NVIDIA GeForce RTX 4090` is found too."""

    def plain(text: str) -> str:
        return re.sub(r"nvidia|geforce|tesla|rtx|sxm\d?|80gb|hbm3|[\s_-]", "", text.lower())

    if card := next((card for card in CARDS if plain(card.name) == plain(name)), None):
        return card
    raise OptionError(
        f"gpu is {name!r}, which is not one of {', '.join(card.name for card in CARDS)}. "
        "Name the nearest, and give your card's GiB with --memory_limit."
    )


def usual_card(limit_bytes: float) -> Card:
    """For a GPU of which only the memory is known."""
    cards = [named_card(name) for name in ("rtx4090", "l40s", "h100")]
    return next((card for card in cards if limit_bytes <= (card.memory_mib + _CUDA_OWN_MIB) * 2**20), cards[-1])


def assumed_speeds(device_type: str, limit_bytes: float, dtype: torch.dtype, nodes: int) -> Speeds:
    """For a run that is too short to be worth measuring, and for what can't be measured."""
    return usual_card(limit_bytes).speeds(dtype, nodes) if device_type == "cuda" else ASSUMED_CPU
