"""Adapters as PEFT stores them: one A and one B per linear module of the Transformers model."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from litlora.checkpoint.files import read_json, write_json
from litlora.checkpoint.folder import Checkpoint
from litlora.checkpoint.peft_targets import target_settings
from litlora.checkpoint.weights import StoredTensor, list_tensors
from litlora.errors import CheckpointError
from litlora.model.config import Dtypes, LoRAConfig
from litlora.model.gpt import GPT
from litlora.model.lora import LoRALinear

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
# These change what the same tensors mean. Other extras, such as DoRA, show as tensors that we don't expect.
_UNREAD_SETTINGS = ("use_rslora", "rank_pattern", "alpha_pattern", "alora_invocation_tokens", "layer_replication")


def _peft_tensors(model: GPT, checkpoint: Checkpoint) -> Iterator[tuple[str, dict[str, int]]]:
    """Each adapter parameter's name, with the names and row counts of the PEFT tensors that it stacks."""
    for name, layer in model.adapted_layers().items():
        modules = {f"base_model.model.{checkpoint.peft_module(name, part)}": n for part, n in layer.adapted.items()}
        yield f"{name}.lora_a", {f"{module}.lora_A.weight": layer.rank for module in modules}
        yield f"{name}.lora_b", {f"{module}.lora_B.weight": rows for module, rows in modules.items()}


def to_peft(model: GPT, checkpoint: Checkpoint, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename and split whole tensors, given by the name of their adapter parameter."""
    return {
        key: piece.clone()
        for name, rows in _peft_tensors(model, checkpoint)
        for key, piece in zip(rows, values[name].split(list(rows.values())), strict=True)
    }


def write_adapter(folder: Path, model: GPT, checkpoint: Checkpoint, values: Mapping[str, Tensor]) -> None:
    save_file(to_peft(model, checkpoint, values), folder / WEIGHTS_FILE, metadata={"format": "pt"})
    lora = model.lora
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": checkpoint.source.name,
        "revision": checkpoint.source.revision,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha % 1 == 0 else lora.alpha,
        **target_settings(model, checkpoint),
        "bias": "none",
        "init_lora_weights": True,
        "inference_mode": True,
    }
    write_json(folder / CONFIG_FILE, config)


@dataclass(frozen=True)
class StoredAdapter:
    folder: Path
    base_model: str | None
    revision: str | None
    rank: int
    alpha: float
    tensors: Mapping[str, StoredTensor]

    @classmethod
    def open(cls, folder: Path) -> "StoredAdapter":
        config = read_json(folder / CONFIG_FILE)
        unread = [key for key in _UNREAD_SETTINGS if config.get(key)]
        if config.get("init_lora_weights", True) not in (True, False, "gaussian"):
            unread.append("init_lora_weights")  # PiSSA and its like also change the base weights.
        if config.get("peft_type") != "LORA" or not {"r", "lora_alpha"} <= config.keys():
            unread.append("peft_type")
        if unread:
            raise CheckpointError(f"{folder} is not a plain LoRA adapter (see its {unread[0]}). Load it with PEFT.")
        base, revision = config.get("base_model_name_or_path"), config.get("revision")
        return cls(folder, base, revision, config["r"], config["lora_alpha"], list_tensors(folder / WEIGHTS_FILE))

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def lora_config(self, checkpoint: Checkpoint) -> LoRAConfig:
        """The parts and blocks that the file has tensors for."""
        found = [
            (part, name)
            for name, layer in checkpoint.empty_model(LoRAConfig(), Dtypes()).named_modules()
            if isinstance(layer, LoRALinear)
            for part in layer.parts
            if f"base_model.model.{checkpoint.peft_module(name, part)}.lora_A.weight" in self.tensors
        ]
        first_layer = min((int(name.split(".")[1]) for part, name in found if part != "head"), default=0)
        return LoRAConfig(frozenset(part for part, _ in found), self.rank, self.alpha, first_layer=first_layer)

    def require_fit(self, model: GPT, checkpoint: Checkpoint) -> None:
        layout = dict(_peft_tensors(model, checkpoint))
        needed = {key: (n, model.get_parameter(name).shape[1]) for name in layout for key, n in layout[name].items()}
        if odd := needed.items() ^ {key: tensor.shape for key, tensor in self.tensors.items()}.items():
            raise CheckpointError(
                f"The adapter in {self.folder} does not fit {checkpoint.source.name}, or is not plain LoRA: "
                f"{min(odd)[0]} is missing, unexpected or of another shape. Check that this is its base model."
            )

    def values(self, model: GPT, checkpoint: Checkpoint) -> dict[str, Tensor]:
        """The inverse of `to_peft`."""
        self.require_fit(model, checkpoint)
        layout = dict(_peft_tensors(model, checkpoint))
        return {name: torch.cat([self.tensors[key].rows(0, n) for key, n in layout[name].items()]) for name in layout}
