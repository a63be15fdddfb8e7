"""The benchmarks' own checkpoints, as the folders that a user would pass."""

import math
import os
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor

from benchmarks.model_shapes import config_of
from litlora.adapters.peft import write_adapter
from litlora.checkpoint.folder import Checkpoint, WeightedCheckpoint
from litlora.checkpoint.storage import packable_layers
from litlora.checkpoint.write import LazyTensor, with_stacked_experts, write_shards
from litlora.files import read_json, write_json
from litlora.model.config import Dtypes, LoRAConfig
from litlora.options.run import FinetuneOptions

_LLAMA = {"architectures": ["LlamaForCausalLM"], "rope_theta": 500000.0}
_TINY = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
CONFIGS = {
    "1b": config_of("meta-llama/Llama-3.2-1B-Instruct") | _LLAMA,
    "8b": config_of("meta-llama/Llama-3.1-8B-Instruct") | _LLAMA,
}
CONFIGS["tiny"] = CONFIGS["8b"] | _TINY | {"num_attention_heads": 2, "num_key_value_heads": 1}
_TEMPLATE = (
    "{% for m in messages %}{{ m.content }} {% if m.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
)
_NOISE = 2**24 + 1  # Values that are drawn, and then repeated. The number is odd, so that no two rows are the same.


def random_if_named(model: str, folder: Path) -> str:
    """A name in `CONFIGS` becomes a folder with random weights. A folder or a hub id stays as it is."""
    return str(write_random_model(CONFIGS[model], folder)) if model in CONFIGS else model


def write_random_model(config: dict[str, Any], folder: Path) -> Path:
    shapes, noise = _write_all_but_weights(config, folder), (0.02 * torch.randn(_NOISE)).bfloat16()

    def pieces(name: str, start: int) -> Iterator[Tensor]:
        left, is_norm = math.prod(shapes[name]), len(shapes[name]) == 1 and "bias" not in name
        while left:
            piece, start = noise[start : start + left], 0
            left -= len(piece)
            yield piece + 1 if is_norm else piece

    starts = dict(zip(shapes, torch.randint(_NOISE, (len(shapes),)).tolist(), strict=True))
    write_shards(folder, [LazyTensor(n, s, torch.bfloat16, partial(pieces, n, starts[n])) for n, s in shapes.items()])
    return folder


def write_zero_model(config: dict[str, Any], folder: Path) -> Path:
    """Its weights are a hole in a sparse file, which takes neither time nor disk space."""
    shapes = _write_all_but_weights(config, folder)
    tensors = [LazyTensor(name, shape, torch.bfloat16, list) for name, shape in shapes.items()]
    size, path = sum(tensor.nbytes for tensor in tensors), folder / "model.safetensors"
    write_shards(folder, tensors, size)
    os.truncate(path, path.stat().st_size + size)
    return folder


def write_random_adapter(base: Path, folder: Path) -> Path:
    """Of rank 16, on the layers that a run adapts by default."""
    checkpoint = Checkpoint.open(str(base))
    model = checkpoint.empty_model(LoRAConfig(FinetuneOptions("base").adapted_parts, 16, 16), Dtypes())
    values = {name: 0.005 * torch.randn(p.shape) for name, p in model.named_parameters() if p.requires_grad}
    folder.mkdir()
    write_adapter(folder, model, checkpoint, values)
    return folder


def _write_all_but_weights(config: dict[str, Any], folder: Path) -> dict[str, tuple[int, ...]]:
    """Returns the weights' shapes. The tokenizer reads each number as the token of that id."""
    folder.mkdir()
    write_json(folder / "config.json", config | {"eos_token_id": 0})
    special = {"</s>": 0, "<pad>": 2}  # Unsloth insists on a padding token of its own.
    numbers = {str(token): token for token in range(config["vocab_size"]) if token not in special.values()}
    tokenizer = Tokenizer(models.WordLevel(special | numbers, "1"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(special))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "chat_template": _TEMPLATE}
    write_json(folder / "tokenizer_config.json", settings | {"pad_token": "<pad>"})
    checkpoint = Checkpoint.open(str(folder))
    stored = checkpoint.stored_shapes(checkpoint.empty_model(LoRAConfig(), Dtypes()))
    tensors = [LazyTensor(name, shape, torch.bfloat16, list) for _, parts in stored for name, shape in parts.items()]
    unwritten = WeightedCheckpoint(checkpoint.source, checkpoint.model_type, checkpoint.config, None, {})
    return {tensor.name: tensor.shape for tensor in with_stacked_experts(tensors, unwritten)}


def _words(codes: Tensor, order: tuple[int, ...] = tuple(range(8))) -> Tensor:  # (n, 8 m) -> (n, m)
    return sum(codes[:, column::8].int() << 4 * place for place, column in enumerate(order)).contiguous()


def quantise_module(weight: Tensor, method: str, group_size: int, act_order: bool) -> dict[str, Tensor]:
    order = torch.randperm(weight.shape[1]) if act_order else torch.arange(weight.shape[1])
    groups = order // group_size
    lowest, highest = weight[:, order.argsort()].float().unflatten(1, (-1, group_size)).aminmax(dim=2)
    scales = ((highest - lowest) / 15).half()
    zeros = (-lowest / scales).round().clamp(1, 15)
    codes = (weight / scales.float()[:, groups] + zeros[:, groups]).round().clamp(0, 15)
    if method == "gptq":
        tensors = {"qweight": _words(codes).T.contiguous(), "qzeros": _words(zeros.T - 1), "g_idx": groups.int()}
    else:
        interleaved = (0, 2, 4, 6, 1, 3, 5, 7)
        tensors = {"qweight": _words(codes.T, interleaved), "qzeros": _words(zeros.T, interleaved)}
    return tensors | {"scales": scales.T.contiguous()}


def write_quantised(
    model: str | Path, folder: Path, method: str = "gptq", group_size: int = 128, act_order: bool = False
) -> Path:
    """A 4-bit GPTQ or AWQ copy, rounded to the nearest code. Its size and speed are a calibrated one's."""
    checkpoint = Checkpoint.open(str(model)).with_weights()
    source, empty = checkpoint.source.folder, checkpoint.empty_model(LoRAConfig(), Dtypes())
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*", "*.bin*"))
    tensors = {stored.name: stored.read() for stored in checkpoint.tensors.values()}
    stacks = dict(checkpoint.stored_parameters(empty))
    group_size = math.gcd(group_size, *(layer.inputs for _, layer in packable_layers(empty)))
    for name, _ in packable_layers(empty):
        for stored in stacks[f"{name}.weight"]:
            del tensors[stored.name]
            pieces = quantise_module(stored.rows(0, stored.shape[0]), method, group_size, act_order)
            tensors |= {stored.name.removesuffix("weight") + piece: value for piece, value in pieces.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    settings = {"quant_method": method, "bits": 4, "group_size": group_size, "desc_act": act_order}
    write_json(folder / "config.json", read_json(source / "config.json") | {"quantization_config": settings})
    return folder
