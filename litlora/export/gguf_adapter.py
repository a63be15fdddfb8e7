"""A LoRA adapter in the form that llama.cpp lays over a base model's GGUF file."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from litlora.checkpoint.folder import Checkpoint
from litlora.errors import CheckpointError
from litlora.export.changes import Changes, LowRank
from litlora.model.config import DeltaNetConfig

ARCHITECTURES = {  # By `model_type`
    **{name: name for name in ("llama", "qwen2", "qwen3", "gemma", "gemma2", "gemma3", "olmo2", "phi3", "smollm3")},
    "mistral": "llama",
    "mixtral": "llama",
    "gemma3_text": "gemma3",
    "qwen3_moe": "qwen3moe",
    "qwen3_vl": "qwen3vl",
    **dict.fromkeys(("qwen3_5", "qwen3_5_text"), "qwen35"),
    **dict.fromkeys(("qwen3_5_moe", "qwen3_5_moe_text"), "qwen35moe"),
    **dict.fromkeys(("gemma4", "gemma4_text"), "gemma4"),
    "gpt_oss": "gpt-oss",
    "granite": "granite",
    "lfm2": "lfm2",
    "olmo3": "olmo2",
}
# Here llama.cpp rotates neighbouring rows of a head, where Transformers pairs row i with row i + half.
_ROTATES_NEIGHBOURS = ("llama", "smollm3", "granite")
_EXPERT = re.compile(r"(?<=\.experts)\.(\d+)")
# Newer converters store these pairs of a dense Qwen3.5's weights as one.
_FUSED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
Factors = tuple[Tensor, Tensor]  # (n, r, in) and (n, out, r), for n experts or one module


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


def has_fused_form(changes: Changes, checkpoint: Checkpoint) -> bool:
    """Whether base files come in two layouts, each of which needs its own adapter."""
    return ARCHITECTURES[checkpoint.model_type] == "qwen35" and any(".in_proj_" in path for path in changes.modules)


def write_gguf(path: Path, changes: Changes, checkpoint: Checkpoint, fused: bool = False) -> None:
    import gguf

    architecture = ARCHITECTURES[checkpoint.model_type]
    member = next(member for member, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(member, checkpoint.config.layers), {}
    for module, (a, b) in _modules(changes, checkpoint):
        name = names.get_name(module.replace("language_model.", ""))
        if name is None:
            raise CheckpointError(f"This gguf package has no name for {module}. Upgrade it, or run merge_lora.")
        if architecture in _ROTATES_NEIGHBOURS and name.endswith(("attn_q", "attn_k")):
            b = _pair_rows(b, checkpoint.config.attentions[0].head_size)
        tensors[name] = _with_tiled_heads(module, a, b, checkpoint) if ".linear_attn." in module else (a, b)
    rank = next(iter(tensors.values()))[0].shape[1]
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, changes.scale * rank)  # llama.cpp divides by each tensor's rank.
    for name, factors in (_with_fused_pairs(tensors, checkpoint) if fused else tensors).items():
        for suffix, tensor in zip(("lora_a", "lora_b"), factors, strict=True):
            values = tensor if name.endswith("_exps") else tensor[0]
            writer.add_tensor(f"{name}.weight.{suffix}", values.contiguous().numpy())
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _modules(changes: Changes, checkpoint: Checkpoint) -> Iterator[tuple[str, Factors]]:
    """The converter takes a stack of gate and up projections apart, except Gemma 4's."""
    experts = checkpoint.config.experts
    for module, stack in _stacks(changes.modules).items():
        a, b = (torch.stack(factor) for factor in zip(*(change.factors() for change in stack), strict=True))
        if experts and module.endswith(".mlp.experts.gate_up_proj"):
            halves = (b[:, ::2], b[:, 1::2]) if experts.interleaved else b.chunk(2, 1)
            for name, half in zip(("gate_proj", "up_proj"), halves, strict=True):
                yield module.replace("gate_up_proj", name), (a, half)
        else:
            yield module, (a, b)


def _delta_net(checkpoint: Checkpoint) -> DeltaNetConfig:
    return next(mixer for mixer in checkpoint.config.mixers if isinstance(mixer, DeltaNetConfig))


def _with_tiled_heads(module: str, a: Tensor, b: Tensor, checkpoint: Checkpoint) -> Factors:
    """Value heads that share a key head are neighbours in Transformers. In llama.cpp the key heads take turns."""
    net = _delta_net(checkpoint)
    size = 1 if module.endswith(("in_proj_a", "in_proj_b")) else net.value_size
    order = torch.arange(net.value_heads * size).view(net.key_heads, -1, size).transpose(0, 1).flatten()
    if module.endswith("out_proj"):
        return a[..., order], b
    first = b.shape[1] - len(order)  # The queries and keys come before the values.
    return a, torch.cat([b[:, :first], b[:, first + order]], 1)


def _with_fused_pairs(tensors: Mapping[str, Factors], checkpoint: Checkpoint) -> dict[str, Factors]:
    """A pair's adapters become one of twice the rank. A module without an adapter gets zeros."""
    net, found = _delta_net(checkpoint), dict(tensors)
    values = net.value_heads * net.value_size
    rows = {"attn_qkv": 2 * net.key_heads * net.key_size + values, "attn_gate": values}
    for block, (fused, pair) in itertools.product(range(checkpoint.config.layers), _FUSED.items()):
        given = {name: found.pop(key) for name in pair if (key := f"blk.{block}.{name}") in found}
        if given:
            a = next(iter(given.values()))[0]
            empty = {name: (0 * a, a.new_zeros(1, rows.get(name, net.value_heads), a.shape[1])) for name in pair}
            each_a, each_b = zip(*(empty | given).values(), strict=True)
            found[f"blk.{block}.{fused}"] = torch.cat(each_a, 1), 2 * torch.block_diag(*(b[0] for b in each_b))[None]
    return found


def _stacks(modules: Mapping[str, LowRank]) -> dict[str, list[LowRank]]:
    """llama.cpp holds a block's experts in one tensor. Any other module is a stack of one."""
    stacks = defaultdict(list)
    for module in sorted(modules, key=lambda module: [int(number) for number in _EXPERT.findall(module)]):
        stacks[_EXPERT.sub("", module)].append(modules[module])
    return stacks


def _pair_rows(b: Tensor, head_size: int) -> Tensor:  # (1, out, r)
    return b.unflatten(1, (-1, 2, head_size // 2)).transpose(2, 3).flatten(1, 3)
