"""What a family's table holds, and the reading of the config keys that families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from litlora.families.settings import Settings, Unsupported, activation, rope_config
from litlora.model.config import AttentionConfig, BlockConfig, GPTConfig

# Randomness and extra losses that act only in training. Each would tie the result to how the examples are packed.
_REGULARISERS = (
    *("attention_dropout", "hidden_dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop", "residual_dropout"),
    *("router_jitter_noise", "output_router_logits"),
)
_NOT_A_DECODER = ("add_cross_attention", "use_bidirectional_attention")


@dataclass(frozen=True)
class Family:
    model_type: str
    defaults: Settings  # What Transformers assumes for a key that config.json leaves out
    # The fields of GPTConfig, BlockConfig and AttentionConfig that are this family's own. For the last two, a tuple
    # gives each block its own value. A `mixer` of None is attention.
    config: Callable[[Settings], dict[str, Any]]
    weights: Mapping[str, str]  # Our name of a module or linear part -> the checkpoint's, with {} for the block's index
    keys: Mapping[str, str] = field(default_factory=dict)  # Llama's name of a config key -> this family's
    unread_keys: tuple[str, ...] = ()  # Llama's keys that mean nothing in this family's config
    section: str | None = None  # The key that holds the text model's settings, in a multimodal model
    # Where that section can be one of several families: those, with the one that is assumed first
    text_families: tuple["Family", ...] = ()
    other_weights: Callable[[GPTConfig], Mapping[str, str]] = lambda config: {}  # Those that depend on the config
    # How a name begins in the file -> in Transformers. With a leading dot, a piece from within the name
    loaded_as: Mapping[str, str] = field(default_factory=dict)
    unloaded: tuple[str, ...] = ()  # The modules that we never run, such as a vision tower
    optional_prefix: str = ""  # Of every name but the head's. Some files leave it out
    transposed: bool = False  # The blocks' linear weights are stored as (in, out)
    experts_transposed: bool = False  # Transformers holds the stacked experts as (experts, in, out)
    has_padding_row: bool = True  # Transformers gives its embedding `pad_token_id` as `padding_idx`
    # A new model's output projections are drawn smaller, by the square root of their count.
    scales_residual_init: bool = False

    def gpt_config(self, stored: Settings) -> GPTConfig:
        if self.text_families and (section := stored.get(self.section or "")):
            by_type = {family.model_type: family for family in self.text_families}
            if (model_type := section.get("model_type", next(iter(by_type)))) not in by_type:
                raise Unsupported(f"the text model '{model_type}'")
            return by_type[model_type].gpt_config(self._text_settings(stored))
        settings = {**self.defaults, **self._text_settings(stored)}
        settings |= {key: settings[own] for key, own in self.keys.items() if settings.get(own) is not None}
        if asked := [key for key in _NOT_A_DECODER if settings.get(key) not in (None, False, "vision")]:
            raise Unsupported(asked[0])
        if settings.get("is_causal") is False:
            raise Unsupported("is_causal false")
        if settings.get("per_layer_config") and "global_head_dim" not in self.defaults:
            raise Unsupported("per_layer_config")
        own = self.config(settings)
        width, heads, layers = (settings[key] for key in ("hidden_size", "num_attention_heads", "num_hidden_layers"))
        if "head_dim" in self.unread_keys and width % heads:
            raise ValueError(f"{heads} heads can't share a width of {width}")
        shared = {
            "vocab_size": settings["vocab_size"],
            "width": width,
            "mlp_width": settings["intermediate_size"] or 4 * width,
            "heads": heads,
            "kv_heads": settings.get("num_key_value_heads") or heads,
            "head_size": settings.get("head_dim") or width // heads,
            "context": settings["max_position_embeddings"],
            "norm_eps": settings["rms_norm_eps"],
            "tied_head": settings["tie_word_embeddings"],
            "switched_off": tuple(f"{key} {settings[key]}".lower() for key in _REGULARISERS if settings.get(key)),
        }
        shared["initial_deviation"] = settings.get("initializer_range") or 0.02
        padding, vocabulary = settings.get("pad_token_id"), settings["vocab_size"]
        if self.has_padding_row and isinstance(padding, int) and -vocabulary <= padding < vocabulary:
            shared["padding_token"] = padding % vocabulary
        if "activation" not in own:
            shared["activation"] = activation(settings["hidden_act"], self.keys.get("hidden_act", "hidden_act"))
        if "rope" not in own:
            shared["rope"] = rope_config(settings, partial="partial_rotary_factor" in self.defaults)
        return _gpt_config(shared | own, layers)

    def in_wrapper(self, model_type: str, unloaded: tuple[str, ...], **others: Any) -> "Family":
        """This family as the text model of a multimodal one, which keeps it under `model.language_model`."""
        weights = {ours: _replace(name, {"model.": "model.language_model."}) for ours, name in self.weights.items()}
        return replace(self, model_type=model_type, section="text_config", weights=weights, unloaded=unloaded, **others)

    def _text_settings(self, stored: Settings) -> Settings:
        if self.section is None:
            return {key: value for key, value in stored.items() if key not in self.unread_keys}
        # The head is the wrapper's. Where that is silent, as in Mistral's files, the text model decides.
        tied = {key: value for key, value in stored.items() if key == "tie_word_embeddings"}
        return {**(stored.get(self.section) or {}), **tied}

    def loaded_name(self, stored: str) -> str:
        """What Transformers calls a stored module once it is loaded, and so what PEFT calls it."""
        return _replace(stored, self.loaded_as)

    def stored_name(self, name: str) -> str:
        """The name that Transformers saves a module or tensor under, given that name or any other that it reads."""
        name = _replace(name, {loaded: stored for stored, loaded in self.loaded_as.items()})
        return name if name.startswith((self.optional_prefix, self.weights["head"])) else self.optional_prefix + name

    def unloaded_name(self, name: str) -> str | None:
        """One spelling of a name within those modules, which each version of Transformers nests in its own way."""
        plain = name.removeprefix("model.").replace(".vision_model.", ".")
        return plain if plain.partition(".")[0] in self.unloaded else None


def _gpt_config(values: dict[str, Any], layers: int) -> GPTConfig:
    attention_keys, block_keys = ({own.name for own in fields(kind)} for kind in (AttentionConfig, BlockConfig))

    def of_block(keys: set[str], index: int) -> dict[str, Any]:
        return {key: v[index] if isinstance(v, tuple) else v for key, v in values.items() if key in keys}

    def block(index: int) -> BlockConfig:
        own = of_block(block_keys, index)
        return BlockConfig(own.pop("mixer", None) or AttentionConfig(**of_block(attention_keys, index)), **own)

    others = {key: value for key, value in values.items() if key not in attention_keys | block_keys}
    return GPTConfig(blocks=tuple(map(block, range(layers))), **others)


def _replace(name: str, replacements: Mapping[str, str]) -> str:
    found = (old for old in replacements if (old in name if old.startswith(".") else name.startswith(old)))
    return name if (old := next(found, None)) is None else name.replace(old, replacements[old], 1)
