"""A gated short convolution. Its cache holds the last few inputs, and a shared prefix's last ones are gathered."""

from collections.abc import Sequence

from torch import Tensor

from litlora.batch import Batch
from litlora.model.block import Mixed
from litlora.model.cache import StateCache
from litlora.model.config import ConvolutionConfig, Dtypes, GPTConfig, LoRAConfig
from litlora.model.lora import FusedLinear, LoRALinear
from litlora.model.mixers.recurrent import Convolution, RecurrentBlock


class ConvolutionBlock(RecurrentBlock):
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
        self._states = [self.convolution.tail]

    def _project(
        self, x: Tensor, cos: Tensor | None, sin: Tensor | None, dropout_keys: Tensor | None
    ) -> tuple[Tensor, ...]:
        key, query, value = self.convolution_in(x, dropout_keys).chunk(3, 1)
        return key * value, query.contiguous()

    def _continue(
        self, inputs: Sequence[Tensor], batch: Batch, states: Sequence[Tensor | None], cache: StateCache | None
    ) -> Mixed:
        x, query = inputs
        return Mixed(self.convolution(x, batch, states[0], cache), (query,))

    def _output(self, mixed: Tensor, dropout_keys: Tensor | None, *gates: Tensor) -> Tensor:
        return self.convolution_out(mixed * gates[0], dropout_keys)
