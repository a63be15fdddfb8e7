"""The placements that the options allow, from the fastest."""

from dataclasses import replace

from litlora.model.gpt import GPT
from litlora.options.run import FinetuneOptions
from litlora.parallel.placement import Placement, linear_layers
from litlora.planner.hardware import Hardware


def fast_placements(options: FinetuneOptions, model: GPT, hardware: Hardware) -> list[list[Placement]]:
    """In groups: whole copies, sharding inside a machine, and across machines. Each ends with its most sharded."""
    policy = options.wrap_policy
    whole = [[Placement()]] if policy in ("auto", "none") or hardware.ranks == 1 else []
    if policy == "none":
        return whole
    spreads = sorted({hardware.ranks // hardware.nodes, hardware.ranks} - {1})
    if policy != "auto":
        return whole + [[Placement(policy, ranks)] for ranks in spreads]
    frozen = any(not parameter.requires_grad for parameter in model.blocks.parameters())
    counts = range(len(model.blocks) - 1 if frozen else 0, -1, -1)
    return whole + [[Placement("block", ranks, whole_blocks) for whole_blocks in counts] for ranks in spreads]


def last_resorts(options: FinetuneOptions, model: GPT, hardware: Hardware) -> list[Placement]:
    leanest = fast_placements(options, model, hardware)[-1][-1]
    placements = []
    if leanest.wrap_policy != "none":
        placements.append(leanest := replace(leanest, frugal=True))
        if options.wrap_policy == "auto":
            placements.append(replace(leanest, wrap_policy="frozen_linear"))
    frozen = not any(layer.weight.requires_grad for layer in linear_layers(model.blocks))
    if hardware.device_type == "cuda" and options.grad_checkpoint is not False and frozen:
        placements += [replace(leanest, streamed_blocks=count + 1) for count in range(len(model.blocks))]
    return placements
