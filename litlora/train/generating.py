"""Generating between steps, with the weights that are being trained. Each replica answers its own share."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import torch

from litlora.batch import Batch, Piece
from litlora.generation.engine import Engine, Request
from litlora.model.adapted import AdaptedModel
from litlora.model.gpt import GPT
from litlora.parallel.fabric import Ranks
from litlora.parallel.fsdp import reshard
from litlora.parallel.launch import Report
from litlora.parallel.watchdog import heartbeat
from litlora.planner.hardware import GIB
from litlora.planner.plan import Plan
from litlora.planner.sampling import MOST_AT_ONCE

# Caching the adapters for generation needs this many times their float32 bytes. The cached B is padded with zeros, and
# generation itself needs room too.
_CAST_COPIES = 3


def generate(
    model: GPT,
    plan: Plan,
    ranks: Ranks,
    requests: Sequence[Request],
    may_graph: bool,
    agree: Callable[[list[int]], list[int]],  # Gives the stages of a pipeline the same tokens
    report: Report,
) -> list[list[int] | None]:
    """Each answer with its stop token, or None where the logits were not finite. Every rank gets them all."""
    replicas = plan.sharding.data_parallel_size(ranks.count)
    replica, share = ranks.index * replicas // ranks.count, math.ceil(len(requests) / replicas)
    own = requests[replica * share : (replica + 1) * share]  # Neighbours often have the same prompt.
    adapted = AdaptedModel.between_steps(model, cast=_has_room_for_casts(model, plan, ranks.device))
    engine = Engine(
        adapted,
        batch_size=min(len(own), MOST_AT_ONCE),
        cached_tokens=plan.cached_tokens or math.inf,
        state_tokens=plan.state_tokens,
        may_graph=may_graph and plan.sharding.holds_all_weights,
        say=report,
        agree=agree,
        device=ranks.device,
    )
    generations = [engine.add(request) for request in own]
    in_lockstep = _in_lockstep(adapted, ranks) if plan.sharding.uses_fsdp else contextlib.nullcontext()
    # Compiling for each new shape would take longer than it saves.
    with torch.compiler.set_stance("force_eager"), in_lockstep:
        while engine.unfinished:
            engine.step()
            heartbeat()
    reshard(model)
    by_rank = ranks.gather([None if each.error else each.tokens for each in generations])
    return [answer for answers in by_rank[:: ranks.count // replicas] for answer in answers]


@contextlib.contextmanager
def _in_lockstep(model: AdaptedModel, ranks: Ranks) -> Iterator[None]:
    """An all-gather needs every rank, so those that have finished run on one token until the last has."""

    def announce(*_: object) -> None:
        ranks.gather(True)

    with model.decoder.register_forward_pre_hook(announce, prepend=True):
        yield
    idle = Batch.of_pieces([Piece([0], 0, 1)]).to(ranks.device)
    while any(ranks.gather(False)):
        model(idle)


def _has_room_for_casts(model: GPT, plan: Plan, device: torch.device) -> bool:
    """Whether the adapters can be cast once for all generated tokens: the plan has not counted this memory."""
    if device.type != "cuda" or plan.sharding.shards_adapters:
        return False
    torch.cuda.empty_cache()  # What then stays reserved includes the training graphs' pool.
    layers = [layer for layer in model.adapted_layers().values() if not layer.lora_a.is_meta]
    casts = sum(layer.lora_a.nbytes + layer.lora_b.nbytes for layer in layers if not layer.cast)
    taken = max(torch.cuda.memory_reserved(device), plan.predicted_peak_gib * GIB if plan.cached_tokens else 0)
    return taken + _CAST_COPIES * casts <= plan.memory_limit_gib * GIB
