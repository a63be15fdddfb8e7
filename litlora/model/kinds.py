"""Which of a model's blocks are alike, so that planning and the start-up checks need to run only one of each kind."""

from collections.abc import Hashable

from litlora.model.gpt import GPT


def block_kinds(model: GPT) -> list[int]:
    """For each block, the index of the first one that runs the same kernels on tensors of the same shapes."""
    firsts: dict[Hashable, int] = {}
    return [firsts.setdefault(_kind(model, index), index) for index in range(len(model.blocks))]


def _kind(model: GPT, index: int) -> Hashable:
    block = model.block(index)
    parameters = tuple((name, parameter.shape) for name, parameter in block.named_parameters())
    carried = tuple(block.reads.values()), tuple(block.writes.values())
    return type(block), model.angles_of(index), model.config.windows[index] is None, carried, parameters
