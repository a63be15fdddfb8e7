"""The ways in which a block lets tokens see earlier ones. Each is a kind of `Block`, with its own cache."""

from litlora.model.block import Block
from litlora.model.config import AttentionConfig, ConvolutionConfig, DeltaNetConfig, Dtypes, GPTConfig, LoRAConfig
from litlora.model.mixers.attention import AttentionBlock
from litlora.model.mixers.convolution import ConvolutionBlock
from litlora.model.mixers.delta_net import DeltaNetBlock
from litlora.model.mixers.ngrams import NGramBlock

_BLOCKS: dict[type, type[Block]] = {
    AttentionConfig: AttentionBlock,
    ConvolutionConfig: ConvolutionBlock,
    DeltaNetConfig: DeltaNetBlock,
}


def new_block(config: GPTConfig, index: int, lora: LoRAConfig, dtypes: Dtypes) -> Block:
    block = config.blocks[index]
    return (NGramBlock if block.ngrams else _BLOCKS[type(block.mixer)])(config, index, lora, dtypes)
