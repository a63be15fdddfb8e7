"""Adapters as PEFT stores them: one A and one B per linear module of the Transformers model."""

import json
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from litlora.adapters.new_tokens import starting_rows
from litlora.adapters.peft_import import FACTOR, AdapterTensor, doubles_only_gate_up, in_our_names, with_one_rank
from litlora.adapters.peft_names import (
    PREFIX,
    TOKEN_ROWS,
    adapts_experts,
    layer_tensors,
    peft_tensors,
    target_settings,
    token_modules,
    with_stacked_experts,
)
from litlora.adapters.targets import adapting, all_targets
from litlora.checkpoint.folder import Checkpoint, WeightedCheckpoint, begins_with
from litlora.checkpoint.tensors import list_tensors, open_safetensors
from litlora.checkpoint.write import save_tensors
from litlora.errors import CheckpointError
from litlora.files import read_json, write_json
from litlora.model.config import LoRAConfig
from litlora.model.gpt import GPT
from litlora.runs.folder import ADAPTER_FILES, identity_files

CONFIG_FILE, WEIGHTS_FILE = ADAPTER_FILES
_DIGEST_KEY = "litlora_base_digest"  # In the weights' metadata, which travels with them and which PEFT ignores
# These change what the same tensors mean. Other extras show as tensors that we don't expect.
_UNSUPPORTED_SETTINGS = ("alora_invocation_tokens", "layer_replication")
_BLOCK_NUMBER = re.compile(r"\b\d+\.")


def to_peft(model: GPT, checkpoint: Checkpoint, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Split our fused adapter parameters, given unsharded by name, into PEFT's tensors."""
    tensors = {
        key: piece.clone()
        for name, rows in peft_tensors(model, checkpoint)
        for key, piece in zip(rows, values[name].split(list(rows.values())), strict=True)
    }
    return with_stacked_experts(tensors) if checkpoint.stacks_experts else tensors


def write_adapter(folder: Path, model: GPT, checkpoint: Checkpoint, values: Mapping[str, Tensor]) -> None:
    digest = checkpoint.digest if isinstance(checkpoint, WeightedCheckpoint) else None
    tensors, folded = to_peft(model, checkpoint, values), checkpoint.folded
    tensors |= {key: tensor.contiguous() for key, tensor in folded.values.items()} if folded else {}
    _save_with_digest(tensors, folder / WEIGHTS_FILE, digest)
    lora = model.lora
    if lora.rank_stabilised and adapts_experts(model) and not checkpoint.stacks_experts:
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
    if folded:
        config |= folded.settings
        config["target_modules"] += sorted({match[1] for match in map(FACTOR.fullmatch, folded.tensors) if match})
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
    saved_modules: tuple[str, ...]  # The ends of the paths of modules that it holds full copies of
    keeps_tie: bool  # Such a copy of a tied embedding is also the head
    bias: str  # Which biases it holds, in PEFT's words
    picks_blocks: bool  # Its config can leave out blocks. Otherwise a block without tensors means another model
    base_digest: str | None  # Of the weights that it was trained on, if that is known
    is_redirected: bool = False  # The user has named another base model than the recorded one
    is_folded: bool = False  # Whatever `fold` can apply to the checkpoint has been taken out

    @classmethod
    def open(cls, folder: Path) -> "StoredAdapter":
        config = read_json(folder / CONFIG_FILE)
        if doubles_only_gate_up(config):
            config |= {"r": 2 * config["r"], "lora_alpha": 2 * config["lora_alpha"]}
            del config["rank_pattern"], config["alpha_pattern"]
        unsupported = [key for key in _UNSUPPORTED_SETTINGS if config.get(key)]
        if config.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
            unsupported.append("init_lora_weights")  # PiSSA and its like also change the base weights.
        if config.get("peft_type") != "LORA":
            unsupported.append("peft_type")
        unsupported += [
            key for key in ("r", "lora_alpha") if not isinstance(config.get(key), int | float) or config[key] <= 0
        ]
        indices = config.get("trainable_token_indices") or {}
        indices = indices if isinstance(indices, dict) else {"": indices}
        if not all(map(_are_ids, indices.values())):
            unsupported.append("trainable_token_indices")
        if unsupported:
            raise _not_plain(folder, unsupported[0])
        settings = LoRAConfig(
            rank=int(config["r"]),
            alpha=config["lora_alpha"],
            rank_stabilised=bool(config.get("use_rslora")),
            dora=bool(config.get("use_dora")),
            tokens=tuple(sorted({token for ids in indices.values() for token in ids})),
        )
        if (folder / "adapter_model.bin").exists() and not (folder / WEIGHTS_FILE).exists():
            raise CheckpointError(f"{folder} has no {WEIGHTS_FILE}. Load it with PEFT and save it again.")
        stored = list_tensors(folder / WEIGHTS_FILE)
        try:
            tensors, settings = with_one_rank(stored, config, settings)
        except (ValueError, TypeError, AttributeError, re.error) as error:
            raise _not_plain(folder, f"rank_pattern and alpha_pattern: {error}") from None
        base_model = config.get("base_model_name_or_path")
        return cls(
            folder,
            base_model,
            config.get("revision"),
            settings,
            indices,
            tensors,
            saved_modules=tuple(map(str, config.get("modules_to_save") or ())),
            keeps_tie=bool(config.get("ensure_weight_tying")),
            bias=str(config.get("bias") or "none"),
            picks_blocks=_picks_blocks(config),
            base_digest=_recorded_digest(folder / WEIGHTS_FILE, base_model),
        )

    def for_named_base(self, checkpoint: Checkpoint) -> "StoredAdapter":
        """Mark whether the user named a different base model. Naming the run's own does not accept changed weights."""
        return replace(
            self, is_redirected=os.path.abspath(checkpoint.source.name) != os.path.abspath(str(self.base_model))
        )

    def require_base(self, checkpoint: WeightedCheckpoint) -> None:
        """Other base weights are accepted only if the user named them, such as the unquantised version of a model."""
        if self.base_digest in (None, checkpoint.digest):
            return
        fact = f"The weights of {checkpoint.source.name} are not those that the adapter in {self.folder} was trained on"
        if not self.is_redirected:
            raise CheckpointError(
                f"{fact}: they have been replaced since. Put those back, or name a copy of them as the base model. "
                "To use the new weights on purpose, put them in another folder and name that."
            )
        print(f"{fact}.\nThey are used because you named them, so test the result.", file=sys.stderr)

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
            target
            for target in all_targets(checkpoint)
            if f"{PREFIX}{checkpoint.peft_module(*target)}.lora_A.weight" in self.tensors
        ]
        lora = adapting(found, self.settings, checkpoint)
        return lora if self.picks_blocks else replace(lora, block_parts=())

    def require_fit(self, model: GPT, checkpoint: Checkpoint) -> None:
        """Every tensor must match a parameter. Copies of frozen weights are compared once those are downloaded."""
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
        has_both = checkpoint.config.tied_head and found.keys() >= {*ends}
        may_untie = not isinstance(checkpoint, WeightedCheckpoint)  # The weights may hold a head after all.
        if has_both and (may_untie or begins_with(*(self.tensors[key] for key in ends))):
            del found[ends[1]]  # Once a tied head has grown, PEFT stores the same rows for it.
        if extra := [key for key in found if ".lora_embedding_" in key or self._is_outside_lora(key, checkpoint)]:
            raise self._needs_merging(checkpoint, extra[0])
        if mismatched := needed.items() ^ found.items():
            raise self.misfit(checkpoint, f"{min(mismatched)[0]} is missing, unexpected or of another shape")
        if self.token_indices and model.head.adapted:
            raise self.misfit(checkpoint, "it has both trained tokens and an adapter on the head")
        if isinstance(checkpoint, WeightedCheckpoint):
            for key, name in copies.items():
                if name not in checkpoint.tensors or not begins_with(self.tensors[key], checkpoint.tensors[name]):
                    raise self._needs_merging(checkpoint, key)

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
        """PEFT stores the full embedding and head if one is adapted or has grown. With the checkpoint's names."""
        copies: dict[str, str] = {}
        for module in ("embedding", "head"):
            weight = checkpoint.stored_module("embedding" if checkpoint.config.tied_head else module) + ".weight"
            for wrapper in ("", ".base_layer", ".token_adapter.base_layer"):
                path = PREFIX + checkpoint.peft_module(module) + wrapper
                copies |= {f"{path}.weight": weight, f"{path}.bias": f"{checkpoint.stored_module(module)}.bias"}
        rows = (self.vocab_size(checkpoint),)
        saved = tuple(f"{module}.{kind}" for module in self.saved_modules for kind in ("weight", "bias"))
        return {
            key: copies[key]
            for key, stored in self.tensors.items()
            if key in copies and stored.shape[:1] == rows and not key.endswith(saved)
        }

    def _is_outside_lora(self, key: str, checkpoint: Checkpoint) -> bool:
        is_full_tensor = key.endswith(("weight", "bias")) and ".lora_" not in key
        return is_full_tensor or checkpoint.family.unloaded_name(key.removeprefix(PREFIX)) is not None

    def _needs_merging(self, checkpoint: Checkpoint, key: str) -> CheckpointError:
        if self.is_folded:
            return self.misfit(checkpoint, f"the model has no place for {key}")
        return CheckpointError(
            f"The adapter in {self.folder} changes more than the linear layers of {checkpoint.source.name}: see its "
            f"{key}. Merge it with `litlora merge_lora`, and use the merged model here."
        )

    def misfit(self, checkpoint: Checkpoint, cause: str) -> CheckpointError:
        return CheckpointError(
            f"The adapter in {self.folder} does not fit {checkpoint.source.name}, or is not plain LoRA: {cause}. "
            "Check that this is its base model. If it is, load or merge the adapter with PEFT."
        )


def _save_with_digest(tensors: dict[str, Tensor], path: Path, digest: str | None) -> None:
    metadata = {"format": "pt"} | ({_DIGEST_KEY: digest} if digest else {})
    save_tensors(tensors, path, metadata)
    with path.open("r+b") as file:  # safetensors orders the metadata at random, and equal runs should give equal files.
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size)) | {"__metadata__": metadata}
        file.seek(8)
        file.write(json.dumps(header, separators=(",", ":")).encode())


def _recorded_digest(path: Path, base_model: str | None) -> str | None:
    """The digest of the base weights, or None for another tool's adapter. litlora 0.2 kept it in the run's records."""
    with open_safetensors(path) as file:
        if digest := (file.metadata() or {}).get(_DIGEST_KEY):
            return str(digest)
    for record in identity_files(path.parent.resolve()):
        match read_json(record):
            case {"identity": {"weights": str(digest), "options": {"checkpoint_dir": name}}} if name == base_model:
                return digest
    return None


def _not_plain(folder: Path, cause: str) -> CheckpointError:
    return CheckpointError(
        f"{folder} is not a plain LoRA adapter (see its {cause}). Load it with PEFT, or merge it there."
    )


def _picks_blocks(config: Mapping[str, Any]) -> bool:
    targets = config.get("target_modules")
    by_name = targets != "all-linear" if isinstance(targets, str) else bool(_BLOCK_NUMBER.search(str(targets)))
    by_name = by_name or bool(_BLOCK_NUMBER.search(str(config.get("target_parameters"))))
    return by_name or config.get("layers_to_transform") is not None or bool(config.get("exclude_modules"))


def _are_ids(ids: object) -> bool:
    return isinstance(ids, list) and all(type(i) is int and i >= 0 for i in ids) and len(set(ids)) == len(ids)
