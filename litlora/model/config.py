"""What describes a decoder and its adapters."""

from dataclasses import dataclass, replace
from typing import Literal

import torch

from litlora.model.rope import RopeConfig

NormKind = Literal["rms", "offset_rms", "weightless_rms", "layer"]  # offset_rms scales by 1 + weight


def _require_sizes(**sizes: int | None) -> None:
    """A config for training from scratch is often written by hand."""
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{name} {size}")


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_size: int
    window: int | None = None  # The keys that a query sees, or None for all
    rope: RopeConfig | None = None
    # Three modules, or one whose rows are all q, all k, all v, or that order for each key-value head.
    qkv_layout: Literal["apart", "stacked", "interleaved"] = "apart"
    qkv_bias: bool = False
    projection_bias: bool = False
    qk_norm: Literal["each_head", "all_heads", "weightless"] | None = None
    value_norm: bool = False  # Of each head, without a weight
    values_are_keys: bool = False  # As they are before their norm and RoPE
    keys_from: int | None = None  # The earlier block whose keys and values this one reads, having none of its own
    score_scale: float | None = None  # None: 1 / sqrt(head_size)
    score_cap: float | None = None
    sinks: bool = False  # A learned score for each head, which joins the softmax and has no value
    # A sigmoid gate on the attended values. It follows each head's query in one projection, or has its own.
    gate: Literal["after_query", "each_head", "each_channel"] | None = None

    def __post_init__(self) -> None:
        _require_sizes(heads=self.heads, head_size=self.head_size)
        _require_sizes(**{} if self.window is None else {"sliding window": self.window})
        if self.kv_heads < 1 or self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} heads can't share {self.kv_heads} key-value heads")
        if self.head_size % 2 and self.rope and self.rope.partial_rotary_factor == 1:
            raise ValueError(f"RoPE needs an even head size, not {self.head_size}")


@dataclass(frozen=True)
class DeltaNetConfig:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # Of the convolution
    gate: Literal["silu", "sigmoid"] = "silu"
    interleaved: bool = False  # q, k, v and the gate are one module, and so are both rates, with rows by key head

    def __post_init__(self) -> None:
        _require_sizes(key_heads=self.key_heads, value_heads=self.value_heads, taps=self.taps)
        _require_sizes(key_size=self.key_size, value_size=self.value_size)
        if self.value_heads % self.key_heads:
            raise ValueError(f"{self.value_heads} value heads can't share {self.key_heads} key heads")


@dataclass(frozen=True)
class ConvolutionConfig:
    taps: int
    bias: bool = False

    def __post_init__(self) -> None:
        _require_sizes(taps=self.taps)


MixerConfig = AttentionConfig | DeltaNetConfig | ConvolutionConfig


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    per_token: int
    width: int  # Inside each expert's MLP
    renormalise: bool = True  # A token's routing weights are scaled to add up to 1
    stacked: bool = False  # Gate and up are one module, with one adapter
    interleaved: bool = False  # In that module, the gate has the even rows
    bias: bool = False  # Of the experts and the router
    shared_width: int = 0  # Of a dense MLP beside the experts
    shared_gate: bool = False  # Its result is scaled by a sigmoid of the input
    # The experts, the router and the dense MLP each have their own norms, and each expert a learned scale.
    own_norms: bool = False

    def __post_init__(self) -> None:
        _require_sizes(experts=self.count, **{"expert width": self.width})
        if not 1 <= self.per_token <= self.count:
            raise ValueError(f"{self.per_token} experts for each token, out of {self.count}")


@dataclass(frozen=True)
class NGramsConfig:
    """Hashed embeddings of the n-grams that end at a token, from 2 to `longest` tokens long."""

    width: int  # Of all heads' rows side by side
    longest: int
    heads: int  # As many for each length
    least_rows: int  # Of a head
    rows_multiple: int  # A block's table is padded to it
    seed: int  # Of the hashes
    end_token: int
    taps: int  # Of the convolution
    factors: tuple[int, ...] = ()  # Of the hashes, where the checkpoint holds them. Otherwise they come from the seed

    def __post_init__(self) -> None:
        _require_sizes(heads=self.heads, rows_multiple=self.rows_multiple, taps=self.taps)
        if self.longest < 2 or self.width % self.heads or not 1 <= self.least_rows < 2**32:
            raise ValueError(f"n-grams of {self.longest} in {self.heads} heads of {self.least_rows} rows")


@dataclass(frozen=True)
class BlockConfig:
    mixer: MixerConfig
    mlp_width: int
    experts: ExpertsConfig | None = None  # In place of the MLP
    ngrams: NGramsConfig | None = None  # Added to the block's input

    def __post_init__(self) -> None:
        _require_sizes(mlp_width=self.mlp_width)
        if self.ngrams and not isinstance(self.mixer, DeltaNetConfig):
            raise ValueError("n-gram embeddings in a block without Gated DeltaNet")


@dataclass(frozen=True)
class GPTConfig:
    """The defaults are Llama's."""

    vocab_size: int
    width: int
    context: int
    blocks: tuple[BlockConfig, ...]
    norm_eps: float
    tied_head: bool
    context_limit: str | None = None  # Why no text may outgrow `context`, where none may
    overflows_float16: bool = False  # The residual stream does

    embedding_scale: float = 1.0
    embedding_norm: bool = False  # Without a weight
    padding_token: int | None = None  # Looking it up gives its row no gradient
    initial_deviation: float = 0.02  # Of a new model's random weights
    learned_positions: bool = False  # A table of `context` rows
    layer_input_width: int = 0  # Of the per-layer embeddings, which give each block an input of its own
    layer_input_rows: int = 0  # Of their table

    norm: NormKind = "rms"
    final_norm: NormKind | None = None  # None: as the others
    norms_before: bool = True  # On the input of the mixer and of the MLP
    norms_after: bool = False  # On their outputs
    norm_eps_after: float | None = None  # Of those. None: as the others
    parallel: bool = False  # The MLP reads the block's input, as the mixer does
    shared_norm: bool = False  # And through the same norm
    branch_scale: float = 1.0  # Of what the mixer and the MLP add to the residual stream
    layer_scales: bool = False  # Each block's output is multiplied by a stored number
    streams: int = 1  # Residual streams side by side. Gated mixtures of them take the place of the norms
    stream_rank: int = 0  # Of those gates

    activation: Literal["silu", "gelu", "gelu_tanh", "clamped_swiglu"] = "silu"
    gated_mlp: bool = True
    fused_gate_up: bool = False
    mlp_bias: bool = False

    head_bias: bool = False
    logit_scale: float = 1.0  # Before the cap
    logit_cap: float | None = None
    switched_off: tuple[str, ...] = ()  # The config's own dropouts and the like, with their values

    def __post_init__(self) -> None:
        _require_sizes(layers=self.layers, vocab_size=self.vocab_size, width=self.width, context=self.context)
        if not isinstance(self.norm_eps, int | float):
            raise ValueError(f"the norms' epsilon {self.norm_eps}")

    @property
    def layers(self) -> int:
        return len(self.blocks)

    @property
    def residual_width(self) -> int:
        return self.streams * self.width

    @property
    def mixers(self) -> tuple[MixerConfig, ...]:
        """Each distinct one."""
        return tuple(dict.fromkeys(block.mixer for block in self.blocks))

    @property
    def attentions(self) -> tuple[AttentionConfig, ...]:
        return tuple(mixer for mixer in self.mixers if isinstance(mixer, AttentionConfig))

    @property
    def experts(self) -> ExpertsConfig | None:
        """Those of the blocks that have any."""
        return next((block.experts for block in self.blocks if block.experts is not None), None)

    @property
    def ropes(self) -> tuple[RopeConfig | None, ...]:
        """One for each block."""
        return tuple(b.mixer.rope if isinstance(b.mixer, AttentionConfig) else None for b in self.blocks)

    @property
    def windows(self) -> tuple[int | None, ...]:
        """One for each block."""
        return tuple(b.mixer.window if isinstance(b.mixer, AttentionConfig) else None for b in self.blocks)

    @property
    def depends_on_length(self) -> bool:
        """Whether a token's result changes with the length of its example, so that no prefix can be shared."""
        return any(rope.kind in ("dynamic", "longrope") for rope in self.ropes if rope is not None)


@dataclass(frozen=True)
class LoRAConfig:
    """The default adapts nothing."""

    parts: frozenset[str] = frozenset()  # Of query, key, value, projection, gate, up, down and head
    rank: int = 1
    alpha: float = 1
    dropout: float = 0.0
    first_layer: int = 0
    block_parts: tuple[frozenset[str], ...] = ()  # One per block, if those from `first_layer` on are not all alike
    rank_stabilised: bool = False  # rsLoRA
    dora: bool = False
    tokens: tuple[int, ...] = ()  # Sorted. These have trained rows in the embedding and the head
    every_weight: bool = False  # The model's own weights train, as float32 parameters that are cast where they are used
    by_name: bool = False  # Then `parts` holds each layer's own name, and `up` no longer chooses `shared_up` too

    @property
    def scale(self) -> float:
        return self.alpha / (self.rank**0.5 if self.rank_stabilised else self.rank)

    @property
    def backward_from(self) -> int:
        """The first block that the backward pass goes through."""
        return 0 if self.tokens else self.first_layer

    def of_block(self, index: int) -> "LoRAConfig":
        parts = self.block_parts[index] if self.block_parts else self.parts
        return replace(self, parts=parts if index >= self.first_layer else frozenset(), block_parts=())

    def choosing(self, **options: str) -> "LoRAConfig":
        """Also adapt each of these parts if its option is chosen, as with `shared_up="up"`."""
        chosen = {part for part, option in options.items() if option in self.parts and not self.by_name}
        return replace(self, parts=self.parts | chosen)

    def vocab_size(self, config: GPTConfig) -> int:
        return max(config.vocab_size, max(self.tokens, default=0) + 1)


@dataclass(frozen=True)
class Dtypes:
    """Adapters are always float32."""

    weights: torch.dtype = torch.float32  # Of the frozen weights, and of what goes into a matmul
    residual: torch.dtype = torch.float32  # Of the residual stream, where large values build up
    matmul: str = "exact"  # Or int8 or fp8, in which the blocks' linear layers are then stored and multiplied

    @classmethod
    def of(cls, precision: str, matmul: str = "exact") -> "Dtypes":
        # Autocast would round float32 weights before each matmul. Stored rounded, they take half the bytes.
        size, _, mode = precision.partition("-")
        weights = {"bf16": torch.bfloat16, "16": torch.float16, "32": torch.float32}[size]
        return cls(weights, torch.float32 if mode == "mixed" else weights, matmul)
