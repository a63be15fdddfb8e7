"""Putting a checkpoint's state back into the ranks. Only rank 0 needs to see its files."""

import torch
import torch.distributed as dist
from torch import Tensor

from litlora.errors import CheckpointError
from litlora.parallel.watchdog import beat
from litlora.resume.state import Row, State, stored_tensors
from litlora.train.trainer import Trainer


def restore(trainer: Trainer, state: State) -> list[Row]:
    """Every rank must call this. Returns the run's history up to that checkpoint."""
    ranks = trainer.ranks
    tensors, history = (stored_tensors(state.folder), state.history()) if ranks.index == 0 else ({}, [])
    tensors, history = ranks.gather((tensors, history))[0]
    trained = {(name, tuple(p.shape)) for name, p in trainer.model.named_parameters() if p.requires_grad}
    if odd := trained ^ {(name, tensor.shape) for name, tensor in tensors.items() if f"{name}:step" in tensors}:
        raise CheckpointError(
            f"{state.folder} holds other parameters than this run trains, such as {min(odd)[0]}. "
            "Resume it with the command that began it."
        )

    def read(name: str) -> Tensor:
        beat()
        stored = tensors[name]
        value = stored.read().to(ranks.device) if ranks.index == 0 else torch.empty(stored.shape, device=ranks.device)
        if ranks.count > 1:
            dist.broadcast(value, 0)
        return value

    trainer.optimizer.load_state(read)
    return history
