"""A LoRA adapter in the form that llama.cpp lays over a base model's GGUF file."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from litlora.checkpoint.folder import Checkpoint
from litlora.errors import CheckpointError
from litlora.export.changes import Changes, LowRank

ARCHITECTURES = {  # By `model_type`
    **{name: name for name in ("llama", "qwen2", "qwen3", "gemma", "gemma2", "gemma3", "olmo2", "phi3", "smollm3")},
    "mistral": "llama",
    "mixtral": "llama",
    "gemma3_text": "gemma3",
    "qwen3_moe": "qwen3moe",
}
# Here llama.cpp rotates neighbouring rows of a head, where Transformers pairs row i with row i + half.
_ROTATES_NEIGHBOURS = ("llama", "smollm3")
_EXPERT = re.compile(r"(?<=\.experts)\.(\d+)")


def refuse_what_gguf_lacks(changes: Changes, checkpoint: Checkpoint) -> None:
    lacks = {
        f"the architecture '{checkpoint.model_type}'": checkpoint.model_type not in ARCHITECTURES,
        "DoRA": any(change.magnitude for change in changes.modules.values()),
        "the trained rows of new tokens": bool(changes.rows),
        # llama.cpp finds a layer's adapter by its weight's name, which a tied head shares with the embedding.
        "an adapted head that is tied to the embedding": checkpoint.config.tied_head
        and checkpoint.peft_module("head") in changes.modules,
    }
    if found := [what for what, present in lacks.items() if present]:
        raise CheckpointError(
            f"A GGUF adapter from litlora can't carry {' or '.join(found)}. "
            "Run `litlora merge_lora`, and give its folder to llama.cpp's convert_hf_to_gguf.py."
        )


def write_gguf(path: Path, changes: Changes, checkpoint: Checkpoint, rank: int) -> None:
    import gguf

    architecture = ARCHITECTURES[checkpoint.model_type]
    member = next(member for member, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(member, checkpoint.config.layers)
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, changes.scale * rank)  # llama.cpp divides by the rank.
    for module, stack in _stacks(changes.modules).items():
        name = names.get_name(module.replace("language_model.", ""))
        if name is None:
            raise CheckpointError(f"This gguf package has no name for {module}. Upgrade it, or run merge_lora.")
        a, b = (torch.stack(factor) for factor in zip(*(change.factors() for change in stack), strict=True))
        if architecture in _ROTATES_NEIGHBOURS and name.endswith(("attn_q", "attn_k")):
            b = _pair_rows(b, checkpoint.config.head_size)
        for suffix, tensor in (("lora_a", a), ("lora_b", b)):
            writer.add_tensor(f"{name}.weight.{suffix}", (tensor if name.endswith("_exps") else tensor[0]).numpy())
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _stacks(modules: Mapping[str, LowRank]) -> dict[str, list[LowRank]]:
    """llama.cpp holds a block's experts in one tensor. Any other module is a stack of one."""
    stacks = defaultdict(list)
    for module in sorted(modules, key=lambda module: [int(number) for number in _EXPERT.findall(module)]):
        stacks[_EXPERT.sub("", module)].append(modules[module])
    return stacks


def _pair_rows(b: Tensor, head_size: int) -> Tensor:  # (1, out, r)
    return b.unflatten(1, (-1, 2, head_size // 2)).transpose(2, 3).flatten(1, 3)
