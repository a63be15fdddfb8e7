"""The benchmark's own models and data, as the files that a user would pass."""

import itertools
import json
import math
import random
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from litlora.checkpoint.files import write_json
from litlora.checkpoint.folder import Checkpoint
from litlora.model.config import Dtypes, LoRAConfig

VOCABULARY = 128256
SHAPES = {  # Llama 3.2 1B and Llama 3.1 8B
    "1b": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "tie_word_embeddings": False},
}
ROWS_PER_UPDATE = {"small": 8, "short": 48, "long": 4, "prefix": 16}
_COMMON = {"vocab_size": VOCABULARY, "num_attention_heads": 32, "num_key_value_heads": 8, "eos_token_id": 0}
_TEMPLATE = (
    "{% for m in messages %}{{ m.content }} {% if m.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
)
# Model-written, like the demo set that it is put in front of.
_SYSTEM_PROMPT = (
    "You are the help desk assistant of a town library. Answer in plain words, in at most three sentences, and in the "
    "language of the question. If a request is unclear, ask one short question instead of guessing. Never make up "
    "titles, authors, opening hours or fees; say that you don't know, and point to the front desk. Give no medical, "
    "legal or financial advice, but do say where reliable sources can be found. Keep what readers tell you private, "
    "and never ask for a card number or an address. Be patient with children and with people who are new to computers. "
    "When asked to correct or rewrite a text, return only the new text. Give numbers with their units."
)


def write_with_system_prompt(rows: int, path: Path) -> Path:
    demo = files("litlora.data").joinpath("demo.jsonl").read_text(encoding="utf-8").splitlines()
    lines = (json.dumps(json.loads(line) | {"system": _SYSTEM_PROMPT}) + "\n" for line in itertools.cycle(demo))
    path.write_text("".join(itertools.islice(lines, rows)))
    return path


def write_model(size: str, folder: Path) -> Path:
    config = {"model_type": "llama", "max_position_embeddings": 131072, "rope_theta": 500000.0}
    return write_random_model(config | _COMMON | SHAPES[size] | {"architectures": ["LlamaForCausalLM"]}, folder)


def write_random_model(config: dict[str, Any], folder: Path) -> Path:
    """Its tokenizer reads each number as the token of that id."""
    folder.mkdir()
    write_json(folder / "config.json", config)
    tokenizer = Tokenizer(models.WordLevel({"</s>": 0} | {str(i): i for i in range(1, config["vocab_size"])}, "1"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "chat_template": _TEMPLATE}
    write_json(folder / "tokenizer_config.json", settings)

    checkpoint, device = Checkpoint.open(str(folder)), "cuda" if torch.cuda.is_available() else "cpu"
    tensors = {
        name: torch.empty(shape, dtype=torch.bfloat16, device=device)
        .normal_(len(shape) == 1 and "bias" not in name, 0.02)
        .cpu()
        for _, shapes in checkpoint.stored_shapes(checkpoint.empty_model(LoRAConfig(), Dtypes()))
        for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def write_rows(workload: str, updates: int, path: Path, vocabulary: int = VOCABULARY) -> Path:
    """`long` rows have 2,048 tokens, all trained. Others have about 170, of which the last 70% are trained.

    `prefix` puts the same 400 untrained tokens, as of a system prompt, in front of each.
    """
    rng = random.Random(0)
    shared = list(range(100, 500)) if workload == "prefix" else []
    with path.open("w") as file:
        for _ in range(updates * ROWS_PER_UPDATE[workload]):
            length = 2048 if workload == "long" else max(16, min(1024, int(rng.lognormvariate(math.log(135), 0.7))))
            prompt = 1 if workload == "long" else int(0.3 * length)
            ids = rng.choices(range(100, vocabulary), k=length - 1)  # The stop token is the last.
            parts = {"prompt": shared + ids[:prompt], "completion": ids[prompt:]}
            print(json.dumps({key: " ".join(map(str, part)) for key, part in parts.items()}), file=file)
    return path
