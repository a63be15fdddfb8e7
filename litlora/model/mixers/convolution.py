"""A gated short convolution. Its cache holds the last few inputs, and a shared prefix's last ones are gathered."""

from torch import Tensor, nn

from litlora.batch import Batch
from litlora.model.block import Block, Mixed
from litlora.model.cache import CacheLayout, StateCache
from litlora.model.config import ConvolutionConfig, Dtypes, GPTConfig, LoRAConfig
from litlora.model.lora import FusedLinear, LoRALinear, frozen
from litlora.ops.convolution import causal_convolution, convolution_step


class Convolution(nn.Module):
    """Causal and depthwise."""

    def __init__(self, channels: int, taps: int, dtypes: Dtypes, bias: bool = False, silu: bool = False) -> None:
        super().__init__()
        self.weight = frozen(channels, 1, taps, dtype=dtypes.weights)
        self.bias = frozen(channels, dtype=dtypes.weights) if bias else None
        self.silu = silu
        self.tail = (taps - 1, channels), dtypes.weights  # What a cache holds of one sequence

    def forward(self, x: Tensor, batch: Batch, tails: Tensor | None, decoding: bool) -> Tensor:  # (T, C) -> (T, C)
        """A cache's `tails` are updated in place."""
        if tails is not None and decoding:
            return convolution_step(x, self.weight[:, 0], tails, bias=self.bias, silu=self.silu)
        return causal_convolution(x, self.weight[:, 0], batch, tails, bias=self.bias, silu=self.silu)


class ConvolutionBlock(Block):
    """The input's three projections act as a key, a query and a value do, and the LoRA options choose them so."""

    def _add_mixer(self, config: GPTConfig, index: int, lora: LoRAConfig, dtypes: Dtypes) -> None:
        mixer, width = self.config.mixer, config.width
        assert isinstance(mixer, ConvolutionConfig)
        options = {f"convolution_{option}": option for option in ("key", "query", "value")}
        lora = lora.choosing(**options, convolution_out="projection")
        parts = dict.fromkeys(options, width)
        self.convolution_in = FusedLinear(width, parts, mixer.bias, lora, dtypes, "convolution_in")
        self.convolution = Convolution(width, mixer.taps, dtypes, mixer.bias)
        self.convolution_out = LoRALinear(width, {"convolution_out": width}, mixer.bias, lora, dtypes)
        self.cache_bytes_per_sequence = (mixer.taps - 1) * width * dtypes.weights.itemsize

    def new_cache(self, layout: CacheLayout) -> StateCache:
        return StateCache(layout, self.convolution.tail)

    def _project(
        self, x: Tensor, cos: Tensor | None, sin: Tensor | None, dropout_keys: Tensor | None
    ) -> tuple[Tensor, ...]:
        key, query, value = self.convolution_in(x, dropout_keys).chunk(3, 1)
        return key * value, query.contiguous()

    def _mix(self, inputs: list[Tensor], batch: Batch, cache: StateCache | None) -> Mixed:
        x, query = inputs
        (tails,) = (None,) if cache is None else cache.read(x.device)
        y = self.convolution(x, batch, tails, cache is not None and cache.decoding)
        if cache is not None and tails is not None and not cache.decoding:
            cache.write(tails)
        return Mixed(y, (query,))

    def _output(self, mixed: Tensor, dropout_keys: Tensor | None, *gates: Tensor) -> Tensor:
        return self.convolution_out(mixed * gates[0], dropout_keys)
