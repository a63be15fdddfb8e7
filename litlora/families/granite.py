"""Dense Granite: Llama with a multiplier on its embedding, scores, branches and logits."""

from litlora.families.family import Family
from litlora.families.llama import LLAMA

GRANITE = Family(
    model_type="granite",
    defaults={
        **LLAMA.defaults,
        **dict.fromkeys(("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"), 1.0),
    },
    config=lambda settings: {
        **LLAMA.config(settings),
        "embedding_scale": settings["embedding_multiplier"],
        "score_scale": settings["attention_multiplier"],
        "branch_scale": settings["residual_multiplier"],
        "logit_scale": 1 / settings["logits_scaling"],
    },
    weights=LLAMA.weights,
)
