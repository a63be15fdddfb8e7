"""One small table per model family: its config keys and weight names."""

from litlora.families.llama import LLAMA
from litlora.families.mistral import MISTRAL
from litlora.families.qwen import QWEN2, QWEN3

FAMILIES = {family.model_type: family for family in (LLAMA, MISTRAL, QWEN2, QWEN3)}
