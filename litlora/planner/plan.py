"""The value of every `auto`. A plan changes what a run costs, never its result."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import torch

from litlora.data.batches import Packing
from litlora.data.examples import Examples
from litlora.data.updates import count_updates, updates
from litlora.errors import OptionError
from litlora.model.gpt import GPT
from litlora.model.lora import LoRALinear
from litlora.ops.attention import has_flash_attention
from litlora.options.run import FinetuneOptions, Precision, WrapPolicy
from litlora.planner.abilities import can_compile, require_abilities
from litlora.planner.memory import MemoryEstimate, estimate, frozen_bytes

GIB = 2**30
_USABLE_SHARE = 0.8  # Of the free memory. The rest covers fragmentation and the estimate's error.
_PLAINLY_FITS_TOKENS = 2048  # A whole copy fits plainly if it leaves room for micro-batches of this size.
# Larger micro-batches are no faster, and on a CPU they fall out of the cache. Sharded, each one repeats every gather.
_ENOUGH_TOKENS = {"cpu": 2048, "gpu": 16384}
_SHARDED_TOKENS_FACTOR = 2
_SAMPLED_UPDATES = 200
# The work from which compiling saves more time than it takes: a minute or two of the device's time.
_FLOPS_WORTH_COMPILING = {"cpu": 4e13, "cuda": 1e16}
# Milliseconds of the fastest GPU's time per block. The host keeps ahead of that, so captures would only cost time.
_BLOCK_FLOPS_THAT_HIDE_LAUNCHES = 4e12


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

    def packing(self, options: FinetuneOptions, model: GPT, examples: Examples, device: torch.device) -> Packing:
        bucketed = self.cuda_graphs or device.type == "mps"  # MPS keeps a compiled graph for every shape that it meets.
        usual_length = int(np.quantile(examples.lengths, 0.998))
        return replace(_packing(options, model, self.micro_batch_tokens), bucketed=bucketed, usual_length=usual_length)


def make_plan(
    options: FinetuneOptions, model: GPT, precision: Precision, examples: Examples, hardware: Hardware
) -> Plan:
    """`model` is unsharded, on the meta device."""
    device, budget, longest = hardware.device, _USABLE_SHARE * hardware.free_bytes, int(examples.lengths.max())
    require_abilities(options, precision, device)
    compiled = _worth_compiling(options, model, examples, hardware) if options.compile == "auto" else options.compile

    def memory(policy: WrapPolicy, recompute: bool) -> MemoryEstimate:
        return estimate(model, device, hardware.ranks, policy, recompute, compiled, longest)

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

    return Plan(
        wrap_policy=policy,
        precision=precision,
        grad_checkpoint=recompute,
        compile=compiled,
        cuda_graphs=_use_graphs(options, model, device, policy, tokens),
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


def _block_flops_per_token(model: GPT) -> int:
    return 4 * sum(m.inputs * len(m.weight) for m in model.blocks[0].modules() if isinstance(m, LoRALinear))


def _use_graphs(options: FinetuneOptions, model: GPT, device: torch.device, policy: WrapPolicy, tokens: int) -> bool:
    possible = policy == "none" and has_flash_attention(device, model.dtypes.weights, model.config.head_size)
    if options.cuda_graphs == "auto":
        return possible and tokens * _block_flops_per_token(model) < _BLOCK_FLOPS_THAT_HIDE_LAUNCHES
    if options.cuda_graphs and not possible:
        raise OptionError("cuda_graphs needs a GPU with flash attention and an unsharded model. Set it to auto.")
    return options.cuda_graphs


def _worth_compiling(options: FinetuneOptions, model: GPT, examples: Examples, hardware: Hardware) -> bool:
    rows = count_updates(examples, options.train) * min(options.train.global_batch_size, examples.row_count)
    tokens = rows * len(examples.tokens) / examples.row_count / hardware.ranks
    flops = tokens * model.config.layers * _block_flops_per_token(model)
    return can_compile(hardware.device) and flops > _FLOPS_WORTH_COMPILING[hardware.device.type]


def _require_room_for_weights(weights: int, policy: WrapPolicy, hardware: Hardware) -> None:
    if weights > hardware.free_bytes:
        sharding = "shard it with --wrap_policy block" if policy == "none" and hardware.ranks > 1 else "add --devices"
        raise OptionError(
            f"The frozen weights take {weights / GIB:.1f} GiB on each rank, but only {hardware.free_bytes / GIB:.1f} "
            f"GiB are free. Choose a smaller model or a 16-bit precision, or {sharding}."
        )
