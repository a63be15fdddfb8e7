"""Per-layer embeddings: a narrow input for each block, which gates a third branch of it."""

from torch import Tensor, nn

from litlora.batch import Batch
from litlora.model.cache import CacheLayout
from litlora.model.config import Dtypes, GPTConfig, LoRAConfig
from litlora.model.layers import Embedding, Norm, rounded, small_linear
from litlora.ops.activation import ACTIVATIONS


def layer_input_name(block: int) -> str:
    return f"layer_input.{block}"


class LayerInputs(nn.Module):
    """Makes those of all blocks, from a table of their own and from the token's embedding."""

    def __init__(self, config: GPTConfig, lora: LoRAConfig, dtypes: Dtypes) -> None:
        super().__init__()
        self._width, self._padding, self._dtype = config.layer_input_width, config.padding_token, dtypes.weights
        self._table_scale, columns = rounded(self._width**0.5, dtypes.weights), config.layers * self._width
        self.layer_embedding = Embedding(config.layer_input_rows, columns, dtypes.weights)
        self.projection = small_linear(config.width, {"layer_inputs_projection": columns}, lora, dtypes)
        self.layer_inputs_norm = Norm(self._width, config, dtypes)

    def new_cache(self, layout: CacheLayout) -> None:
        """They depend on no earlier token."""

    def forward(self, batch: Batch, embedded: Tensor, cache: None) -> dict[str, Tensor]:  # Each (T, width)
        projected = self.projection(embedded.to(self._dtype), batch.dropout_keys) * embedded.shape[1] ** -0.5
        looked_up = self.layer_embedding(batch.tokens, self._padding).to(self._dtype) * self._table_scale
        projected, looked_up = (x.unflatten(1, (-1, self._width)) for x in (projected, looked_up))
        # Block by block in memory, so that compiled code sees the same strides in all of them.
        by_block = ((self.layer_inputs_norm(projected) + looked_up) * 0.5**0.5).transpose(0, 1).contiguous()
        return {layer_input_name(index): tensor for index, tensor in enumerate(by_block.unbind())}


class LayerInputBranch(nn.Module):
    def __init__(self, config: GPTConfig, lora: LoRAConfig, dtypes: Dtypes) -> None:
        super().__init__()
        self._activation, width = config.activation, config.layer_input_width
        self.gate = small_linear(config.width, {"layer_input_gate": width}, lora, dtypes)
        self.down = small_linear(width, {"layer_input_down": config.width}, lora, dtypes)
        self.layer_input_norm = Norm(config.width, config, dtypes, ends_branch=True)

    def forward(self, x: Tensor, layer_input: Tensor, dropout_keys: Tensor | None) -> Tensor:
        gate = ACTIVATIONS[self._activation](self.gate(x.to(layer_input.dtype), dropout_keys))
        return self.layer_input_norm(self.down(gate * layer_input, dropout_keys))
