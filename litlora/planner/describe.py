"""A plan in words."""

import textwrap
from collections.abc import Mapping

from litlora.model.config import Dtypes
from litlora.model.transforms import ActivationPolicy
from litlora.parallel.devices import Devices
from litlora.planner.inputs import PlanInputs
from litlora.planner.plan import Plan

_COLUMNS = 98  # Of a line that is then indented


def describe_plan(plan: Plan, inputs: PlanInputs, devices: Devices) -> str:
    """What each `auto` became, with the option that changes it. Every line fits in 100 columns."""
    dtype = str(Dtypes.of(plan.precision).weights).removeprefix("torch.")
    layers = inputs.checkpoint.config.layers
    compiling, graphs = ("on" if used else "off" for used in (plan.compile, plan.cuda_graphs))
    lines = [
        f"Plan: {devices.ranks} x {devices.type} in {dtype} (--precision {plan.precision}), predicted peak memory "
        f"{plan.predicted_peak_gib:.1f} of {plan.memory_limit_gib:.1f} GiB{' each' * (devices.ranks > 1)}.",
        *_sharding_lines(plan, devices.ranks, layers),
        *_frozen_weight_lines(plan, inputs, devices.type),
        f"Micro-batches of up to {plan.micro_batch_tokens:,} tokens (--train.micro_batch_size, --memory_limit).",
        *_activation_lines(plan, layers, "pair" if inputs.objective.group_size == 2 else "example"),
        f"torch.compile is {compiling} (--compile), and CUDA graphs are {graphs} (--cuda_graphs).",
        *_sampling_lines(plan, inputs),
        *_time_lines(plan),
    ]
    return "\n  ".join(lines)


def describe_sharding(plan: Plan, ranks: int) -> str:
    """For a table's cell."""
    sharding = plan.sharding
    details = _join(
        {
            f"{ranks // sharding.shard_ranks} replicas": 1 < sharding.shard_ranks < ranks,
            f"{len(sharding.stages)} stages": sharding.stages,
            f"{_layers(sharding.replicated_blocks)} replicated": sharding.replicated_blocks,
            f"{_layers(sharding.unsharded_blocks)} gathered once": sharding.unsharded_blocks,
            "no prefetch": not sharding.prefetch,
            f"{_layers(sharding.cpu_offloaded_blocks)} offloaded": sharding.cpu_offloaded_blocks,
        }
    )
    return f"{sharding.wrap_policy} ({details})" if details else sharding.wrap_policy


def describe_activation_policy(policy: ActivationPolicy) -> str:
    """For a table's cell."""
    if not policy.recomputed_blocks:
        return "no activation checkpointing"
    details = _checkpointing_details(policy)
    return f"activation checkpointing on {_layers(policy.recomputed_blocks)}{', ' * bool(details)}{details}"


def usual_policy(plan: Plan) -> ActivationPolicy:
    """Of the usual micro-batch, over the whole model."""
    return _over_stages(plan, 0)


def _over_stages(plan: Plan, size: int) -> ActivationPolicy:
    policies = [stage.passes[size].savers for stage in plan.stages] or [plan.passes[size].savers]
    return ActivationPolicy(
        sum(policy.recomputed_blocks for policy in policies),
        sum(policy.offloaded_blocks for policy in policies),
        min((policy.mlp_tile for policy in policies if policy.mlp_tile), default=None),
    )


def describe_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.{seconds < 10:d}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 3600 else f"{seconds / 3600:,.1f} h"


def _sampling_lines(plan: Plan, inputs: PlanInputs) -> list[str]:
    if not inputs.generations:
        return []
    return [
        f"Each prompt gets {inputs.generations} samples of up to {inputs.new_tokens:,} tokens "
        "(--objective.num_generations, .max_new_tokens),",
        f"  of which {plan.sampled_at_once:,} are written at once. The estimate is for samples that reach the limit.",
    ]


def _time_lines(plan: Plan) -> list[str]:
    steps = f"{plan.steps:,} step{'s' * (plan.steps != 1)}"
    lines = [f"{steps} with {plan.tokens:,} tokens, estimated at {describe_duration(plan.estimated_seconds)}."]
    if plan.faster_seconds:
        lines += [
            f"--wrap_policy {plan.wrap_policy} is estimated to be {plan.estimated_seconds / plan.faster_seconds:.1f} "
            "times slower here than --wrap_policy auto,",
            f"  which would take {plan.faster_policy} and about {describe_duration(plan.faster_seconds)}.",
        ]
    return lines


def _sharding_lines(plan: Plan, ranks: int, layers: int) -> list[str]:
    sharding, option = plan.sharding, f"(--wrap_policy {plan.wrap_policy})"
    if sharding.wrap_policy == "none":
        return [f"No sharding{': each device has its own replica of the model' * (ranks > 1)} {option}."]
    if sharding.stages:
        replicas, sizes = sharding.data_parallel_size(ranks), ", ".join(map(str, sharding.stages))
        pipelines = "A pipeline" if replicas == 1 else f"{replicas} pipelines side by side, each"
        cut = f"{sizes} layers, and about {plan.pipeline_micro_batches} micro-batches a step"
        return _with_details(f"{pipelines} of {len(sharding.stages)} stages {option}", cut)
    sharded = layers - sharding.replicated_blocks - sharding.cpu_offloaded_blocks
    details = {
        f"{ranks // sharding.shard_ranks} replicas of the sharded model (HSDP)": sharding.shard_ranks < ranks,
        f"{sharding.unsharded_blocks} of them all-gathered only once a step": sharding.unsharded_blocks,
        f"{sharding.blocks_per_unit} layers in each unit": sharding.blocks_per_unit > 1,
        "no prefetch, to save memory": not sharding.prefetch,
    }
    line = f"FSDP shards {sharded} of {_layers(layers)} over {sharding.shard_ranks} devices {option}"
    return _with_details(line, _join(details))


def _frozen_weight_lines(plan: Plan, inputs: PlanInputs, device_type: str) -> list[str]:
    options, scheme, lines = inputs.options, inputs.checkpoint.scheme, []
    if scheme is not None:
        lines.append(f"Frozen weights stay quantised as in the checkpoint ({scheme.label}).")
    elif options.quantize:
        lines.append(f"Frozen weights are quantised (--quantize {options.quantize}).")
    if options.matmul != "exact":
        lines.append(f"Frozen weights are stored and multiplied in 8 bits (--matmul {options.matmul}).")
    if plan.offloads_table and device_type != "cpu":
        lines.append("The per-layer embeddings stay in CPU memory.")
    if offloaded := plan.sharding.cpu_offloaded_blocks:
        remedy = "More devices" if lines else "--quantize nf4 or more devices"
        lines += [
            f"Frozen weights of {_layers(offloaded)} are offloaded to the CPU, which is slow.",
            f"Each device pins {plan.host_gib:.1f} GiB of CPU memory. {remedy} would need less.",
        ]
    return lines


def _activation_lines(plan: Plan, layers: int, unit: str) -> list[str]:
    def amount(policy: ActivationPolicy) -> str:
        return f"checkpointing on {policy.recomputed_blocks} of {_layers(layers)}"

    usual, longest = usual_policy(plan), _over_stages(plan, -1)
    line = f"Activation {amount(usual)}" if usual.recomputed_blocks else "No activation checkpointing"
    lines = _with_details(f"{line} (--grad_checkpoint)", _checkpointing_details(usual))
    if longest != usual:
        line = f"The longest {unit}, of {plan.passes[-1].tokens:,} tokens, gets activation {amount(longest)}"
        lines += _with_details(line, _checkpointing_details(longest))
    return lines


def _checkpointing_details(policy: ActivationPolicy) -> str:
    return _join(
        {
            f"the inputs of {policy.offloaded_blocks} offloaded to the CPU": policy.offloaded_blocks,
            f"the MLP in tiles of {policy.mlp_tile or 0:,} tokens": policy.mlp_tile,
        }
    )


def _with_details(line: str, details: str) -> list[str]:
    if not details:
        return [f"{line}."]
    return [f"{line},", *textwrap.wrap(f"with {details}.", _COLUMNS, initial_indent="  ", subsequent_indent="  ")]


def _join(phrases: Mapping[str, object]) -> str:
    return ", ".join(phrase for phrase, applies in phrases.items() if applies)


def _layers(count: int) -> str:
    return f"{count} layer{'s' * (count != 1)}"
