"""A plan in words."""

from litlora.model.savers import Savers
from litlora.parallel.devices import Devices
from litlora.planner.plan import Plan
from litlora.planner.request import Request


def plan_line(plan: Plan, request: Request, devices: Devices) -> str:
    options, scheme = request.options, request.checkpoint.scheme
    stored = options.quantize if scheme is None else scheme.label
    settings = [
        f"{devices.ranks} x {devices.type}",
        f"wrap_policy {placement_words(plan, devices.ranks)}",
        f"precision {plan.precision}",
        *([f"quantize {stored}"] if stored else []),
        f"matmul {options.matmul}",
        *(f"{name} {str(getattr(plan, name)).lower()}" for name in ("grad_checkpoint", "compile", "cuda_graphs")),
        f"up to {plan.micro_batch_tokens:,} tokens a pass",
        f"predicted peak {plan.predicted_peak_gib:.1f} GiB",
    ]
    usual, longest = plan.passes[0], plan.passes[-1]
    lines = [f"Plan: {' | '.join(settings)}"]
    if usual.savers != Savers():
        lines.append(f"To save memory, a pass {savers_words(usual.savers)}.")
    if longest.savers != usual.savers:
        lines.append(f"The longest example, of {longest.tokens:,} tokens, {savers_words(longest.savers)}.")
    if plan.streamed_blocks:
        instead = "More devices" if stored or options.matmul != "exact" else "--quantize nf4 or more devices"
        lines.append(
            f"Streaming is slow, and each rank pins {plan.host_gib:.1f} GiB of the host's memory. "
            f"{instead} would leave less to stream."
        )
    return "\n".join(lines)


def placement_words(plan: Plan, ranks: int) -> str:
    details = {
        f"{ranks // plan.shard_ranks} copies": 1 < plan.shard_ranks < ranks,
        f"{_blocks(plan.whole_blocks)} whole": plan.whole_blocks,
        "frugal": plan.frugal,
        f"{_blocks(plan.streamed_blocks)} streamed from the host": plan.streamed_blocks,
    }
    shown = ", ".join(words for words, applies in details.items() if applies)
    return f"{plan.wrap_policy} ({shown})" if shown else plan.wrap_policy


def savers_words(savers: Savers) -> str:
    steps = {
        f"recomputes {_blocks(savers.recomputed_blocks)}": savers.recomputed_blocks,
        f"offloads the inputs of {savers.offloaded_blocks}": savers.offloaded_blocks,
        f"tiles the MLP by {savers.mlp_tile or 0:,} tokens": savers.mlp_tile,
    }
    return ", ".join(words for words, applies in steps.items() if applies) or "keeps all activations"


def _blocks(count: int) -> str:
    return f"{count} block{'s' * (count != 1)}"
