"""A 4-bit GPTQ or AWQ copy of a checkpoint, rounded to the nearest code. Its size and speed are a calibrated one's."""

import math
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from litlora.checkpoint.files import read_json, write_json
from litlora.checkpoint.folder import Checkpoint
from litlora.checkpoint.storage import packable_layers
from litlora.model.config import Dtypes, LoRAConfig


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
