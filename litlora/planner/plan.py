"""The value of every `auto`. A plan changes what a run costs, never its result."""

import itertools
import os
import shutil
from dataclasses import dataclass, replace

import torch
from torch.utils._triton import has_triton

from litlora.data.batches import Packing
from litlora.data.examples import Examples
from litlora.data.updates import count_updates, updates
from litlora.errors import OptionError
from litlora.model.gpt import GPT
from litlora.model.lora import LoRALinear
from litlora.ops.attention import has_flash_attention
from litlora.options.run import FinetuneOptions, Precision, WrapPolicy
from litlora.planner.memory import MemoryEstimate, estimate, frozen_bytes

GIB = 2**30
_USABLE_SHARE = 0.8  # Of the free memory. The rest covers fragmentation and the estimate's error.
_PLAINLY_FITS_TOKENS = 2048  # A whole copy fits plainly if it leaves room for micro-batches of this size.
# Larger micro-batches are no faster, and on a CPU they fall out of the cache. Sharded, each one repeats every gather.
_ENOUGH_TOKENS = {"cpu": 2048, "gpu": 16384}
_SHARDED_TOKENS_FACTOR = 2
_SAMPLED_UPDATES = 200
# The work from which compiling saves more time than it takes: a minute or two of the device's time.
_FLOPS_WORTH_COMPILING = {"cpu": 6e13, "cuda": 1e16}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    ranks: int
    free_bytes: int  # Of the rank that has least
    used_bytes: int  # What that figure of memory showed before the run


@dataclass(frozen=True)
class Plan:
    wrap_policy: WrapPolicy
    precision: Precision
    grad_checkpoint: bool
    compile: bool
    cuda_graphs: bool
    micro_batch_tokens: int
    predicted_peak_gib: float

    def packing(self, options: FinetuneOptions, model: GPT) -> Packing:
        return replace(_packing(options, model, self.micro_batch_tokens), bucketed=self.cuda_graphs)


def make_plan(
    options: FinetuneOptions, model: GPT, precision: Precision, examples: Examples, hardware: Hardware
) -> Plan:
    """`model` is unsharded, on the meta device."""
    device, budget, longest = hardware.device, _USABLE_SHARE * hardware.free_bytes, int(examples.lengths.max())
    compiled = _worth_compiling(options, model, examples, hardware) if options.compile == "auto" else options.compile
    if compiled and not _can_compile(device):
        raise OptionError("compile needs a C++ compiler on a CPU, or Triton on a CUDA GPU. Set it to auto or false.")

    _require_eight_bit_cores(options.matmul, precision, device)

    def memory(policy: WrapPolicy, recompute: bool) -> MemoryEstimate:
        return estimate(model, device, hardware.ranks, policy, recompute, compiled)

    policy = options.wrap_policy if hardware.ranks > 1 else "none"
    if policy == "auto":
        fits = memory("none", options.grad_checkpoint is not False).peak(max(longest, _PLAINLY_FITS_TOKENS)) <= budget
        policy = "none" if fits else "block"
    _require_room_for_weights(frozen_bytes(model) // (1 if policy == "none" else hardware.ranks), policy, hardware)

    recompute = options.grad_checkpoint
    if recompute == "auto":
        recompute = memory(policy, False).peak(longest) > budget
    enough = _ENOUGH_TOKENS["cpu" if device.type == "cpu" else "gpu"]
    enough *= 1 if policy == "none" else _SHARDED_TOKENS_FACTOR
    allowed = min(enough, memory(policy, recompute).tokens_within(budget))
    tokens = max(longest, _largest_micro_batch(options, examples, _packing(options, model, allowed), hardware.ranks))

    flash = has_flash_attention(device, model.dtypes.weights, model.config.head_size)
    return Plan(
        wrap_policy=policy,
        precision=precision,
        grad_checkpoint=recompute,
        compile=compiled,
        cuda_graphs=options.cuda_graphs and flash and policy == "none",
        micro_batch_tokens=tokens,
        predicted_peak_gib=(hardware.used_bytes + memory(policy, recompute).peak(tokens)) / GIB,
    )


def _packing(options: FinetuneOptions, model: GPT, max_tokens: int) -> Packing:
    # Under these, the same tokens come out differently in different examples.
    differ = options.lora_dropout > 0 or model.config.rope.depends_on_length
    return Packing(max_tokens, options.train.micro_batch_size, share_prefixes=not differ)


def _largest_micro_batch(options: FinetuneOptions, examples: Examples, packing: Packing, ranks: int) -> int:
    """Of the first updates. Memory is set aside for this size, and a rare larger update takes one more pass."""
    return max(
        sum(entry.cost for entry in entries)
        for update in itertools.islice(updates(examples, options.train, options.seed), _SAMPLED_UPDATES)
        for hand in packing.deal(examples, update.examples, ranks)
        for entries in hand
    )


def _can_compile(device: torch.device) -> bool:
    if device.type == "cpu":
        return shutil.which(os.environ.get("CXX", "c++")) is not None
    return device.type == "cuda" and has_triton()


def _worth_compiling(options: FinetuneOptions, model: GPT, examples: Examples, hardware: Hardware) -> bool:
    rows = count_updates(examples, options.train) * min(options.train.global_batch_size, examples.row_count)
    tokens = rows * len(examples.tokens) / examples.row_count / hardware.ranks
    flops = 4 * tokens * sum(m.inputs * len(m.weight) for m in model.blocks.modules() if isinstance(m, LoRALinear))
    return _can_compile(hardware.device) and flops > _FLOPS_WORTH_COMPILING[hardware.device.type]


def _require_eight_bit_cores(matmul: str, precision: Precision, device: torch.device) -> None:
    """A CPU runs the reference, to try the arithmetic. A GPU that could do no better is refused."""
    if matmul == "exact" or device.type == "cpu":
        return
    needed = {"int8": (8, 0), "fp8": (8, 9)}[matmul]
    capable = device.type == "cuda" and torch.cuda.get_device_capability(device) >= needed and has_triton()
    if not capable or precision == "32-true":
        raise OptionError(
            f"matmul {matmul} needs a 16-bit precision, Triton, and a CUDA GPU of compute capability "
            f"{needed[0]}.{needed[1]} or later. Use --matmul exact here."
        )


def _require_room_for_weights(weights: int, policy: WrapPolicy, hardware: Hardware) -> None:
    if weights > hardware.free_bytes:
        sharding = "shard it with --wrap_policy block" if policy == "none" and hardware.ranks > 1 else "add --devices"
        raise OptionError(
            f"The frozen weights take {weights / GIB:.1f} GiB on each rank, but only {hardware.free_bytes / GIB:.1f} "
            f"GiB are free. Choose a smaller model or a 16-bit precision, or {sharding}."
        )
