"""Where a model's parameters are kept, and which of them travel together."""

from dataclasses import dataclass

import torch
from torch import nn

from litlora.model.gpt import GPT
from litlora.model.lora import LoRALinear
from litlora.options.run import WrapPolicy


@dataclass(frozen=True)
class Placement:
    wrap_policy: WrapPolicy = "none"
    shard_ranks: int = 1  # These share one copy. Further ranks hold further copies
    whole_blocks: int = 0  # The last blocks, whose frozen weights every rank holds
    streamed_blocks: int = 0  # The first blocks, whose linear layers' frozen weights stay on the host
    frugal: bool = False  # Nothing is gathered ahead or held for later, and `frozen_linear` shards its adapters too

    @property
    def shards_adapters(self) -> bool:
        return self.wrap_policy == "block" or (self.frugal and self.wrap_policy == "frozen_linear")

    @property
    def hooks_linear_layers(self) -> bool:
        """Then a block can't be compiled or tiled as a whole."""
        return self.wrap_policy == "frozen_linear" or self.streamed_blocks > 0

    def units(self, block: nn.Module) -> list[nn.Module]:
        """What is gathered at once, in the order of use."""
        return list(linear_layers(block)) if self.wrap_policy == "frozen_linear" else [block]

    def streamed_layers(self, model: GPT) -> list[LoRALinear]:
        return linear_layers(model.blocks[: self.streamed_blocks])

    def unsharded(self, model: GPT) -> set[nn.Parameter]:
        """The parameters that FSDP leaves alone."""
        whole = set(model.blocks[len(model.blocks) - self.whole_blocks :].parameters())
        streamed = {layer.weight for layer in self.streamed_layers(model)}
        return {
            p for p in model.parameters() if (not self.shards_adapters if p.requires_grad else p in whole)
        } | streamed


def linear_layers(module: nn.Module) -> list[LoRALinear]:
    return [layer for layer in module.modules() if isinstance(layer, LoRALinear)]


def gathers_rounded(model: GPT) -> bool:
    """Whether trained blocks travel as bfloat16. Their gradients then pass through it, and could overflow float16."""
    return model.lora.every_weight and model.dtypes.weights == torch.bfloat16
