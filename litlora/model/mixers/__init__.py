"""The ways in which a block lets tokens see earlier ones. Each is a kind of `Block`, with its own cache."""

from litlora.model.block import Block
from litlora.model.config import AttentionConfig, Dtypes, GPTConfig, LoRAConfig
from litlora.model.mixers.attention import AttentionBlock

_BLOCKS: dict[type, type[Block]] = {
    AttentionConfig: AttentionBlock,
}


def new_block(config: GPTConfig, index: int, lora: LoRAConfig, dtypes: Dtypes) -> Block:
    return _BLOCKS[type(config.blocks[index].mixer)](config, index, lora, dtypes)
