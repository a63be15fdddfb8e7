"""Adapters as PEFT stores them: one A and one B per linear module of the Transformers model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from litlora.checkpoint.files import read_json, write_json
from litlora.checkpoint.folder import Checkpoint, WeightedCheckpoint, begins_with
from litlora.checkpoint.new_tokens import starting_rows
from litlora.checkpoint.peft_import import AdapterTensor, doubles_only_gate_up, in_our_names
from litlora.checkpoint.peft_names import PREFIX, TOKEN_ROWS, layer_tensors, peft_tensors, token_modules
from litlora.checkpoint.peft_targets import adapts_experts, target_settings
from litlora.checkpoint.weights import list_tensors
from litlora.errors import CheckpointError
from litlora.model.config import Dtypes, LoRAConfig
from litlora.model.gpt import GPT
from litlora.model.lora import LoRALinear

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
# These change what the same tensors mean. Other extras show as tensors that we don't expect.
_UNREAD_SETTINGS = ("rank_pattern", "alpha_pattern", "modules_to_save", "alora_invocation_tokens", "layer_replication")


def to_peft(model: GPT, checkpoint: Checkpoint, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename and split whole tensors, given by the name of their adapter parameter."""
    return {
        key: piece.clone()
        for name, rows in peft_tensors(model, checkpoint)
        for key, piece in zip(rows, values[name].split(list(rows.values())), strict=True)
    }


def write_adapter(folder: Path, model: GPT, checkpoint: Checkpoint, values: Mapping[str, Tensor]) -> None:
    save_file(to_peft(model, checkpoint, values), folder / WEIGHTS_FILE, metadata={"format": "pt"})
    lora = model.lora
    if lora.rank_stabilised and adapts_experts(model):
        # PEFT joins an expert's gate and up adapters and doubles rank and alpha, which keeps only plain LoRA's scale.
        lora = replace(lora, alpha=lora.scale * lora.rank, rank_stabilised=False)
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
    tokens = {checkpoint.peft_module(module): lora.tokens for module in token_modules(checkpoint).values()}
    extras = {
        "use_rslora": lora.rank_stabilised,
        "use_dora": lora.dora,
        "trainable_token_indices": lora.tokens and tokens,
    }
    # Only those in use, since older readers refuse keys that they don't know.
    write_json(folder / CONFIG_FILE, config | {key: value for key, value in extras.items() if value})


@dataclass(frozen=True)
class StoredAdapter:
    folder: Path
    base_model: str | None
    revision: str | None
    settings: LoRAConfig  # Those that don't depend on the model
    token_indices: Mapping[str, list[int]]  # By the end of a module's path. The empty one stands for the embedding
    tensors: Mapping[str, AdapterTensor]

    @classmethod
    def open(cls, folder: Path) -> "StoredAdapter":
        config = read_json(folder / CONFIG_FILE)
        if doubles_only_gate_up(config):
            config |= {"r": 2 * config["r"], "lora_alpha": 2 * config["lora_alpha"]}
            del config["rank_pattern"], config["alpha_pattern"]
        unread = [key for key in _UNREAD_SETTINGS if config.get(key)]
        if config.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
            unread.append("init_lora_weights")  # PiSSA and its like also change the base weights.
        if config.get("peft_type") != "LORA":
            unread.append("peft_type")
        unread += [
            key for key in ("r", "lora_alpha") if not isinstance(config.get(key), int | float) or config[key] <= 0
        ]
        indices = config.get("trainable_token_indices") or {}
        indices = indices if isinstance(indices, dict) else {"": indices}
        if not all(map(_are_ids, indices.values())):
            unread.append("trainable_token_indices")
        if unread:
            raise CheckpointError(
                f"{folder} is not a plain LoRA adapter (see its {unread[0]}). Load it with PEFT, or merge it there."
            )
        settings = LoRAConfig(
            rank=int(config["r"]),
            alpha=config["lora_alpha"],
            rank_stabilised=bool(config.get("use_rslora")),
            dora=bool(config.get("use_dora")),
            tokens=tuple(sorted({token for ids in indices.values() for token in ids})),
        )
        if (folder / "adapter_model.bin").exists() and not (folder / WEIGHTS_FILE).exists():
            raise CheckpointError(f"{folder} has no {WEIGHTS_FILE}. Load it with PEFT and save it again.")
        tensors = list_tensors(folder / WEIGHTS_FILE)
        return cls(folder, config.get("base_model_name_or_path"), config.get("revision"), settings, indices, tensors)

    def on(self, checkpoint: Checkpoint) -> "StoredAdapter":
        """With its tensors named as we name them for that model, which the methods below expect."""
        return replace(self, tensors=in_our_names(self.tensors, checkpoint, self.rank))

    @property
    def rank(self) -> int:
        return self.settings.rank

    @property
    def scale(self) -> float:
        return self.settings.scale

    def vocab_size(self, checkpoint: Checkpoint) -> int:
        return self.settings.vocab_size(checkpoint.config)

    def lora_config(self, checkpoint: Checkpoint) -> LoRAConfig:
        """With the parts and blocks that the file has tensors for."""
        found = [
            (part, name)
            for name, layer in checkpoint.empty_model(LoRAConfig(), Dtypes()).named_modules()
            if isinstance(layer, LoRALinear)
            for part in layer.parts
            if f"{PREFIX}{checkpoint.peft_module(name, part)}.lora_A.weight" in self.tensors
        ]
        first_layer = min((int(name.split(".")[1]) for part, name in found if part != "head"), default=0)
        return replace(self.settings, parts=frozenset(part for part, _ in found), first_layer=first_layer)

    def require_fit(self, model: GPT, checkpoint: Checkpoint) -> None:
        """Every tensor must have its place. Copies of frozen weights are compared once the checkpoint has its own."""
        needed = {
            key: (rows, *model.get_parameter(name).shape[1:])
            for name, stack in layer_tensors(model, checkpoint)
            for key, rows in stack.items()
        }
        added = set(range(checkpoint.config.vocab_size, self.vocab_size(checkpoint)))
        for path, ids in self._token_ids(checkpoint).items():
            if ids or added:  # A module has no row of its own to fall back on for a token that was added.
                needed[f"{PREFIX}{path}.{TOKEN_ROWS}"] = (len(added.union(ids)), checkpoint.config.width)
        copies = self._frozen_copies(checkpoint)
        found = {key: tensor.shape for key, tensor in self.tensors.items() if key not in copies}
        ends = [f"{PREFIX}{checkpoint.peft_module(module)}.{TOKEN_ROWS}" for module in ("embedding", "head")]
        if checkpoint.config.tied_head and found.keys() >= {*ends} and begins_with(*(self.tensors[k] for k in ends)):
            del found[ends[1]]  # Once a tied head has grown, PEFT stores the same rows for it.
        if odd := needed.items() ^ found.items():
            raise self._misfit(checkpoint, f"{min(odd)[0]} is missing, unexpected or of another shape")
        if self.token_indices and model.head.adapted:
            raise self._misfit(checkpoint, "it has both trained tokens and an adapter on the head")
        if isinstance(checkpoint, WeightedCheckpoint):
            for key, name in copies.items():
                if name not in checkpoint.tensors or not begins_with(self.tensors[key], checkpoint.tensors[name]):
                    raise self._misfit(checkpoint, f"{key} differs from the model's")

    def token_rows(self, checkpoint: Checkpoint) -> dict[str, dict[int, Tensor]]:
        """By the path of the embedding or the head. For an adapter that fits."""
        return {
            path: dict(zip(ids, self.tensors[f"{PREFIX}{path}.{TOKEN_ROWS}"].read().float().clone(), strict=True))
            for path, ids in self._token_ids(checkpoint).items()
            if ids
        }

    def values(
        self, model: GPT, checkpoint: WeightedCheckpoint, trained: Mapping[int, tuple[int, ...]] | None = None
    ) -> dict[str, Tensor]:
        """The inverse of `to_peft`. Tokens that it has no rows for start as `trained` says, or with the model's own."""
        self.require_fit(model, checkpoint)
        stacks = layer_tensors(model, checkpoint)
        values = {name: torch.cat([self.tensors[key].read() for key in stack]) for name, stack in stacks}
        if tokens := model.lora.tokens:
            values |= starting_rows(checkpoint, trained or {token: (token,) for token in tokens})
            stored = self.token_rows(checkpoint)
            for name, module in token_modules(checkpoint).items():
                for token, row in stored.get(checkpoint.peft_module(module), {}).items():
                    values[name][tokens.index(token)] = row
        return values

    def _token_ids(self, checkpoint: Checkpoint) -> dict[str, list[int]]:
        given = {end or checkpoint.peft_module("embedding"): ids for end, ids in self.token_indices.items()}
        paths = map(checkpoint.peft_module, token_modules(checkpoint).values())
        return {path: next((ids for end, ids in given.items() if path.endswith(end)), []) for path in paths}

    def _frozen_copies(self, checkpoint: Checkpoint) -> dict[str, str]:
        """PEFT stores the whole embedding and head if one is adapted or has grown. With the checkpoint's names."""
        copies: dict[str, str] = {}
        for module in ("embedding", "head"):
            weight = checkpoint.stored_module("embedding" if checkpoint.config.tied_head else module) + ".weight"
            for wrapper in ("", ".base_layer", ".token_adapter.base_layer"):
                path = PREFIX + checkpoint.peft_module(module) + wrapper
                copies |= {f"{path}.weight": weight, f"{path}.bias": f"{checkpoint.stored_module(module)}.bias"}
        rows = (self.vocab_size(checkpoint),)
        return {key: copies[key] for key, stored in self.tensors.items() if key in copies and stored.shape[:1] == rows}

    def _misfit(self, checkpoint: Checkpoint, cause: str) -> CheckpointError:
        return CheckpointError(
            f"The adapter in {self.folder} does not fit {checkpoint.source.name}, or is not plain LoRA: {cause}. "
            "Check that this is its base model. If it is, load or merge the adapter with PEFT."
        )


def _are_ids(ids: object) -> bool:
    return isinstance(ids, list) and all(type(i) is int and i >= 0 for i in ids) and len(set(ids)) == len(ids)
