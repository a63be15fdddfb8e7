"""OLMo 2: Llama with its norms after each branch, and one norm over all heads of q and of k."""

from litlora.families.family import Family
from litlora.families.llama import LLAMA
from litlora.families.settings import attention_biases

OLMO2 = Family(
    model_type="olmo2",
    defaults={**LLAMA.defaults, "vocab_size": 50304, "pad_token_id": 1, "rms_norm_eps": 1e-5},
    config=lambda settings: {
        "norms_before": False,
        "norms_after": True,
        "qk_norm": "all_heads",
        **attention_biases(settings),
    },
    weights={
        **LLAMA.weights,
        "query_norm": "model.layers.{}.self_attn.q_norm",
        "key_norm": "model.layers.{}.self_attn.k_norm",
        "projection_norm": "model.layers.{}.post_attention_layernorm",
        "down_norm": "model.layers.{}.post_feedforward_layernorm",
    },
)
