"""One block of the decoder: a mixer and an MLP, each a branch of the residual stream."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from litlora.batch import Batch
from litlora.model.cache import Cache, CacheLayout
from litlora.model.config import Dtypes, GPTConfig, LoRAConfig
from litlora.model.layer_inputs import LayerInputBranch, layer_input_name
from litlora.model.layers import Cast, Norm
from litlora.model.lora import frozen
from litlora.model.mlp import MLP
from litlora.model.streams import Streams, read_residual
from litlora.ops.attention import gather_rows


class Mixed(NamedTuple):
    output: Tensor  # (T, ...)
    passed: tuple[Tensor, ...] = ()  # What else the block's second half reads of each token, such as a gate
    written: tuple[Tensor, ...] = ()  # For later blocks, in the order of `writes`


class Block(MLP, ABC):
    """Written as the two halves around `mix`. They read no per-batch Python values, so each is one graph.

    Each mixer is a subclass, in `mixers/`. As child modules, the mixer and the MLP would change parameter names such
    as `blocks.0.qkv.lora_a`, which seed the adapters and key the resume files.
    """

    # What a new model's bare parameters start at, where that is not random
    INITIAL_MEANS: ClassVar[dict[str, float]] = {"layer_scale": 1.0, "router_scale": 1.0, "expert_scales": 1.0}
    cache_bytes_per_token = 0

    def __init__(self, config: GPTConfig, index: int, lora: LoRAConfig, dtypes: Dtypes) -> None:
        super().__init__()
        self.config, self.parallel, self._branch_scale = config.blocks[index], config.parallel, config.branch_scale
        # What the block takes from the carry and adds to it, beside the residual stream, with one token's shape.
        self.reads: dict[str, tuple[int, ...]] = {}
        self.writes: dict[str, tuple[int, ...]] = {}
        self.attention_norm = _norm_before("mixer", config, lora, dtypes)
        self._add_mixer(config, index, lora, dtypes)
        self.projection_norm = _norm_after(config, dtypes)
        self.mlp_norm = None if config.shared_norm else _norm_before("mlp", config, lora, dtypes)
        only_added = not (config.norms_after or config.streams > 1 or config.layer_input_width or config.layer_scales)
        self._add_mlp(config, self.config, lora, dtypes, only_added)
        self.down_norm = _norm_after(config, dtypes)
        self.layer_input = LayerInputBranch(config, lora, dtypes) if config.layer_input_width else None
        if self.layer_input is not None:
            self.reads[layer_input_name(index)] = (config.layer_input_width,)
        self.layer_scale = frozen(1, dtype=dtypes.weights) if config.layer_scales else None

    def forward(
        self,
        x: Tensor,  # (T, D)
        cos: Tensor | None,
        sin: Tensor | None,
        batch: Batch,
        cache: Cache | None,
        last: bool,  # The last block finishes only the picked tokens, as no block needs the others
        *carried: Tensor,  # In the order of `reads`
    ) -> Tensor | tuple[Tensor, ...]:
        """The new residual stream, followed by the tensors of `writes` if there are any."""
        if cache is not None and cache.decoding:
            projected = self._before_decoding(x, cos, sin, cache)
        else:
            projected = self.before_mixer(x, cos, sin, batch.dropout_keys)
        mixed, passed, written = self.mix(projected, carried, batch, cache)
        if last:
            x, mixed, *picked = (gather_rows(tensor, batch.picked) for tensor in (x, mixed, *passed))
            return self.after_mixer(x, mixed, batch.picked_dropout_keys(), *picked)
        y = self.after_mixer(x, mixed, batch.dropout_keys, *passed)
        return (y, *written) if written else y

    def before_mixer(
        self, x: Tensor, cos: Tensor | None, sin: Tensor | None, dropout_keys: Tensor | None
    ) -> tuple[Tensor, ...]:
        return self._project(read_residual(self.attention_norm, x, dropout_keys), cos, sin, dropout_keys)

    def mix(self, projected: Sequence[Tensor], carried: Sequence[Tensor], batch: Batch, cache: Cache | None) -> Mixed:
        """The only step in which tokens meet. On the meta device it saves what its kernels would."""
        if self.layer_input is None:
            return self._mix([*projected, *carried], batch, cache)
        *shared, layer_input = carried
        output, passed, written = self._mix([*projected, *shared], batch, cache)
        return Mixed(output, (*passed, layer_input), written)

    def after_mixer(self, x: Tensor, mixed: Tensor, dropout_keys: Tensor | None, *passed: Tensor) -> Tensor:
        gates = passed if self.layer_input is None else passed[:-1]
        branch = self.projection_norm(self._output(mixed, dropout_keys, *gates))
        y = self._add(x, branch, self.attention_norm, dropout_keys)
        norm, inputs = self.mlp_norm or self.attention_norm, x if self.parallel else y
        branch = self.down_norm(self._mlp(read_residual(norm, inputs, dropout_keys), inputs, dropout_keys))
        y = self._add(y, branch, norm, dropout_keys)
        if self.layer_input is not None:
            y = y + self.layer_input(y, passed[-1], dropout_keys)
        return y if self.layer_scale is None else y * self.layer_scale.to(y.dtype)

    def _add(self, x: Tensor, branch: Tensor, norm_before: nn.Module, dropout_keys: Tensor | None) -> Tensor:
        if isinstance(norm_before, Streams):
            return norm_before.add(x, branch, dropout_keys)
        return x.add(branch, alpha=self._branch_scale)

    # What a mixer provides

    @abstractmethod
    def _add_mixer(self, config: GPTConfig, index: int, lora: LoRAConfig, dtypes: Dtypes) -> None:
        """Make its layers, in the order of their use."""

    @property
    def cache_bytes_per_sequence(self) -> int:
        return 0

    @abstractmethod
    def new_cache(self, layout: CacheLayout) -> Cache | None: ...

    @abstractmethod
    def _project(
        self, x: Tensor, cos: Tensor | None, sin: Tensor | None, dropout_keys: Tensor | None
    ) -> tuple[Tensor, ...]:
        """From the normed input to what `_mix` reads, token by token."""

    def _before_decoding(self, x: Tensor, cos: Tensor | None, sin: Tensor | None, cache: Any) -> tuple[Tensor, ...]:
        """The first half for one new token in each slot. The class's own method is never the compiled one."""
        return type(self).before_mixer(self, x, cos, sin, None)

    @abstractmethod
    def _mix(self, inputs: list[Tensor], batch: Batch, cache: Any) -> Mixed:
        """Each token sees the earlier ones of its example, also those that lie in a shared prefix or in the cache."""

    @abstractmethod
    def _output(self, mixed: Tensor, dropout_keys: Tensor | None, *gates: Tensor) -> Tensor:
        """Back to the model's width, token by token."""


def _norm_before(branch: str, config: GPTConfig, lora: LoRAConfig, dtypes: Dtypes) -> nn.Module:
    if config.streams > 1:
        return Streams(branch, config, lora, dtypes)
    return Norm(config.width, config, dtypes) if config.norms_before else Cast(dtypes.weights)


def _norm_after(config: GPTConfig, dtypes: Dtypes) -> nn.Module:
    return Norm(config.width, config, dtypes, ends_branch=True) if config.norms_after else nn.Identity()
