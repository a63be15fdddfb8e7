"""A Hugging Face model folder, read as it is."""

import functools
import hashlib
import itertools
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from litlora.checkpoint.experts import (
    OF_ONE_EXPERT,
    Joined,
    is_stored_transposed,
    oriented,
    stored_pieces,
    unstacked,
    usual_name,
    with_gate_and_up_joined,
)
from litlora.checkpoint.hub import Source
from litlora.checkpoint.quantised import read_scheme
from litlora.checkpoint.quantised.scheme import PackedTensor, Scheme
from litlora.checkpoint.storage import RoundedWeight, Weight, packable_layers, require_one_format
from litlora.checkpoint.tensors import StoredTensor, Transposed, list_tensors
from litlora.errors import CheckpointError
from litlora.families import FAMILIES
from litlora.families.family import Family
from litlora.families.settings import Unsupported
from litlora.files import read_json
from litlora.model.config import Dtypes, GPTConfig, LoRAConfig
from litlora.model.gpt import GPT
from litlora.model.layers import Embedding
from litlora.model.lora import LoRALinear
from litlora.quant.format import QuantFormat
from litlora.quant.quantise import chosen_format

AnyTensor = StoredTensor | PackedTensor | Transposed | Joined
READ_ELEMENTS = 2**22  # The most to read at once, so that loading holds little beyond what it keeps.
_SAMPLED_TENSORS, _SAMPLED_ELEMENTS = 256, 2**15  # Stored digests depend on these.
# Where the decoder lies in a multimodal model, by the version of Transformers, and in a text-only one.
_DECODER_PREFIXES = ("model.language_model.", "language_model.model.", "model.")


@dataclass(frozen=True)
class Folded:
    """What a run's initial adapter has changed in the checkpoint. The run's own adapter must hold that too."""

    base: "Checkpoint"
    tensors: Mapping[str, Any]  # By their keys in the adapter
    settings: Mapping[str, Any]  # Those of `adapter_config.json` that PEFT needs for them

    @functools.cached_property
    def values(self) -> dict[str, torch.Tensor]:
        """Mapped from the file, which they outlast if it is deleted."""
        return {key: tensor.read() for key, tensor in self.tensors.items()}


@dataclass(frozen=True)
class Checkpoint:
    """The config, known before any weights are downloaded."""

    source: Source
    model_type: str
    config: GPTConfig
    scheme: Scheme | None  # Of a quantised checkpoint
    folded: Folded | None = field(default=None, kw_only=True)

    @classmethod
    def open(cls, model: str, token: str | None = None, revision: str | None = None) -> "Checkpoint":
        source = Source.locate(model, token, revision)
        path = source.folder / "config.json"
        if not path.exists():
            raise CheckpointError(
                f"{model} has no config.json. Name a full Hugging Face model, not an adapter. "
                "To run an adapter from the hub, fetch it with `hf download` and name its folder."
            )
        stored = read_json(path)
        model_type = str(stored.get("model_type"))
        if model_type not in FAMILIES:
            raise CheckpointError(
                f"{model} has the architecture '{model_type}', which litlora does not implement. "
                f"Choose a model of one of these: {', '.join(FAMILIES)}."
            )
        try:
            config = FAMILIES[model_type].gpt_config(stored)
            checkpoint = cls(source, model_type, config, read_scheme(source.folder, stored))
            checkpoint.empty_model(LoRAConfig(), Dtypes())
        except CheckpointError:
            raise
        except Unsupported as error:
            raise CheckpointError(f"{path} asks for {error}, which litlora does not implement.") from None
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RuntimeError) as error:
            raise CheckpointError(f"{path} holds an invalid value ({error}). Fix or replace it.") from None
        return checkpoint

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    def empty_model(self, lora: LoRAConfig, dtypes: Dtypes, quantize: str | None = None) -> GPT:
        """On the meta device. Quantised weights have their packed sizes."""
        require_one_format(self.source.name, self.scheme, quantize, dtypes.matmul)
        with torch.device("meta"):
            model = GPT(self.config, lora, dtypes)
        for name, layer in packable_layers(model):
            if self.scheme is not None:
                formats = {self._stored_format(self.stored_module(name, part), layer.inputs) for part in layer.parts}
                # A layer whose parts are stored in different ways holds them all unquantised.
                if len(formats) == 1 and (quant := formats.pop()):
                    layer.store_as(quant)
            elif quantize:
                layer.store_as(chosen_format(quantize, layer.inputs))
        return model

    def _stored_format(self, module: str, inputs: int) -> QuantFormat | None:
        return None if self.scheme is None else self.scheme.expected_format(module, inputs)

    def stored_module(self, module: str, part: str = "") -> str:
        """The checkpoint's name for one of our modules, such as `blocks.3.mlp_norm`, or for a linear layer's part."""
        words = module.split(".")
        nested = ".".join(words[-2:])
        name, *expert = part.split(".") if part else [nested if nested in self._names else words[-1]]
        return self._names[name].format(*words[1:2], *expert)

    @functools.cached_property
    def _names(self) -> dict[str, str]:
        return {**self.family.weights, **self.family.other_weights(self.config)}

    def stored_name(self, name: str) -> str:
        """The family's name for a module or tensor, given any that files or adapters use, with a wrapper or without."""
        for prefix in _DECODER_PREFIXES if self._decoder_prefix else ():
            if name.startswith(prefix) and name[len(prefix) :].partition(".")[0] in self._decoder_modules:
                return self._decoder_prefix + name[len(prefix) :]
        if self._decoder_prefix and (rest := name.removeprefix("language_model.")).startswith("lm_head."):
            return self._names["head"] + rest.removeprefix("lm_head")
        return self.family.stored_name(name)

    @functools.cached_property
    def _decoder_prefix(self) -> str:
        return next((prefix for prefix in _DECODER_PREFIXES if self._names["embedding"].startswith(prefix)), "")

    @functools.cached_property
    def _decoder_modules(self) -> set[str]:
        return {name.removeprefix(self._decoder_prefix).partition(".")[0] for name in self._names.values()}

    @property
    def stacks_experts(self) -> bool:
        """Whether an expert's gate and up projections are one module, with one adapter, in a stack of all experts."""
        return self.config.experts is not None and self.config.experts.stacked

    def peft_module(self, module: str, part: str = "") -> str:
        """The same module's path in an adapter."""
        return self.family.loaded_name(self.stored_module(module, part))

    def stored_shapes(self, model: GPT) -> Iterator[tuple[str, dict[str, tuple[int, ...]]]]:
        """Each parameter's name, adapters aside, with the names and shapes of the tensors whose rows make it."""
        for name, parameter in model.named_parameters():
            # A loaded adapter's token rows are frozen, and are in the model for as long as it runs.
            if (parameter.requires_grad and not model.lora.every_weight) or name.startswith("tokens."):
                continue
            path, _, kind = name.rpartition(".")
            if kind not in ("weight", "bias"):  # Such as attention sinks, which the family's table names in full
                yield name, {self.stored_module(name): tuple(parameter.shape)}
                continue
            module = model.get_submodule(path)
            if module is model.head and self.config.tied_head and kind == "weight":
                parts = {"embedding": len(parameter)}
            else:
                parts = module.parts if isinstance(module, LoRALinear | Embedding) else {"": len(parameter)}
            columns = (module.inputs,) if isinstance(module, LoRALinear) and kind == "weight" else parameter.shape[1:]
            yield name, {f"{self.stored_module(path, part)}.{kind}": (n, *columns) for part, n in parts.items()}

    def is_transposed(self, model: GPT, parameter: str) -> bool:
        """Whether a file of plain floats holds this parameter as (in, out)."""
        path, _, kind = parameter.rpartition(".")
        in_block = path.startswith("blocks.") and isinstance(model.get_submodule(path), LoRALinear)
        return self.family.transposed and in_block and kind == "weight"

    def require_token(self, token: int, added: Container[int] = ()) -> None:
        """`added` are tokens that an adapter has rows for."""
        if token >= self.config.vocab_size and token not in added:
            raise CheckpointError(
                f"The tokenizer of {self.source.name} gives the id {token}, but the model's embedding has only "
                f"{self.config.vocab_size} rows. Use the tokenizer that the model was trained with."
            )

    def with_weights(self, token: str | None = None) -> "WeightedCheckpoint":
        """Download the weights if need be, and check their names and shapes against the config.

        They are the model's own, whatever was folded into its config.
        """
        if self.folded:
            return self.folded.base.with_weights(token)
        listed = {name: t for path in self.source.weight_files(token) for name, t in list_tensors(path).items()}
        tensors = self._as_weights(listed)
        ends = [self.stored_module(name) + ".weight" for name in ("embedding", "head")]
        config = self._with_stored_hashes(tensors)
        if config.tied_head and ends[0] not in tensors and ends[1] in tensors:  # A file may keep either name.
            tensors[ends[0]] = tensors.pop(ends[1])
        embedding, head = map(tensors.get, ends)
        if config.tied_head and embedding and head and not begins_with(head, embedding):
            config = replace(config, tied_head=False)  # As Transformers does: a stored head that differs is kept.
        checkpoint = WeightedCheckpoint(self.source, self.model_type, config, self.scheme, tensors)
        list(checkpoint.stored_parameters(checkpoint.empty_model(LoRAConfig(), Dtypes())))
        return checkpoint

    def _with_stored_hashes(self, tensors: Mapping[str, AnyTensor]) -> GPTConfig:
        """Transformers reads the n-grams' factors from the file. The seed gives others once a vocabulary has grown."""
        blocks = list(self.config.blocks)
        for index, block in enumerate(blocks):
            ngrams = block.ngrams
            stored = tensors.get(self.stored_module(f"blocks.{index}.ngram_factors")) if ngrams else None
            if ngrams and stored and (stored.dtype, stored.shape) == ("I64", (ngrams.longest,)):
                factors = tuple(stored.rows(0, ngrams.longest).tolist())
                blocks[index] = replace(block, ngrams=replace(ngrams, factors=factors))
        return replace(self.config, blocks=tuple(blocks))

    def _as_weights(self, listed: Mapping[str, StoredTensor]) -> dict[str, AnyTensor]:
        """By the family's names, with a quantised module's tensors as one weight, and each expert by itself."""
        experts, transposed = self.config.experts, self.family.experts_transposed
        if experts is not None:
            listed = unstacked(listed, gate_apart=not self.stacks_experts)
            listed = oriented(listed, self.config.width, experts.width, transposed)
        found = listed if self.scheme is None else self.scheme.weights(listed)
        named: dict[str, AnyTensor] = {self.stored_name(usual_name(name)): tensor for name, tensor in found.items()}
        if experts is None or not experts.stacked:
            return named
        return with_gate_and_up_joined(named, self._decoder_prefix, experts.interleaved)


@dataclass(frozen=True)
class WeightedCheckpoint(Checkpoint):
    tensors: Mapping[str, AnyTensor]
    changed: frozenset[str] = frozenset()  # Of those, the ones that an adapter has put in place of the model's

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the middle rows of many tensors, which further training changes. Hashing all takes minutes."""
        if self.folded and isinstance(self.folded.base, WeightedCheckpoint):
            return self.folded.base.digest
        stored = [piece for tensor in self.tensors.values() for piece in stored_pieces(tensor)]
        # By a hash, because every nth name may be the same projection in each block.
        picked = sorted(stored, key=lambda tensor: hashlib.sha256(tensor.name.encode()).digest())
        digest = hashlib.sha256()
        for tensor in picked[:_SAMPLED_TENSORS]:
            digest.update(tensor.name.encode() + _middle_rows(tensor))
        return digest.hexdigest()[:16]

    def _stored_format(self, module: str, inputs: int) -> QuantFormat | None:
        stored = self.tensors.get(f"{module}.weight")
        return stored.quant if isinstance(stored, PackedTensor) else None

    def rounded_weights(self, quantize: str | None) -> dict[str, Weight]:
        """The weights that `quantize` changes, dequantised to (out, in), by their names on disk."""
        if not quantize or self.scheme is not None:
            return {}
        model = self.empty_model(LoRAConfig(), Dtypes())
        stacks = dict(self.stored_parameters(model))
        return {
            stored.name: RoundedWeight(stored, chosen_format(quantize, layer.inputs))
            for name, layer in packable_layers(model)
            for stored in stacks[f"{name}.weight"]
        }

    def stored_shapes(self, model: GPT) -> Iterator[tuple[str, dict[str, tuple[int, ...]]]]:
        for parameter, shapes in super().stored_shapes(model):
            if parameter.startswith("layer_inputs."):
                shapes = dict(shard for name, shape in shapes.items() for shard in self._shards(name, shape).items())
            yield parameter, shapes

    def _shards(self, name: str, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """A table that is too large for one file is stored as `shard_0`, `shard_1` and so on."""
        names = (f"{name.removesuffix('.weight')}.shard_{index}.weight" for index in itertools.count())
        rows = {shard: self.tensors[shard].shape[0] for shard in itertools.takewhile(self.tensors.__contains__, names)}
        return (
            {shard: (n, *shape[1:]) for shard, n in rows.items()} if sum(rows.values()) == shape[0] else {name: shape}
        )

    def stored_parameters(self, model: GPT) -> Iterator[tuple[str, list[Weight]]]:
        for parameter, shapes in self.stored_shapes(model):
            yield (
                parameter,
                [self._tensor(name, shape, self.is_transposed(model, parameter)) for name, shape in shapes.items()],
            )

    def is_transposed_expert(self, name: str) -> bool:
        """Whether this expert's weight is written as (in, out), as the family or its own files have it."""
        if not (expert := OF_ONE_EXPERT.fullmatch(name)) or expert["kind"] != "weight":
            return False
        return self.family.experts_transposed or is_stored_transposed(self.tensors.get(name))

    def embedding_rows(self, ids: Sequence[int]) -> np.ndarray:
        embedding = self.tensors[self.stored_module("embedding") + ".weight"]
        self.require_token(max(ids, default=0))
        return embedding.rows(0, embedding.shape[0])[list(ids)].float().numpy()

    def _tensor(self, name: str, shape: tuple[int, ...], transposed: bool) -> Weight:
        stored = self.tensors.get(name)
        transposed = transposed and isinstance(stored, StoredTensor)
        shape = shape[::-1] if transposed else shape
        if stored is None or stored.shape != shape or not stored.is_float:
            found = "lacks it" if stored is None else f"holds {stored.dtype} {list(stored.shape)}"
            raise CheckpointError(
                f"The config of {self.source.name} needs {name} as floats of shape {list(shape)}, but the folder "
                f"{found}. Check that config.json and the weights are from the same model."
            )
        return Transposed(stored) if transposed and isinstance(stored, StoredTensor) else stored


def _middle_rows(tensor: StoredTensor) -> bytes:
    if not tensor.shape:
        return tensor.read().float().numpy().tobytes()
    count = max(1, _SAMPLED_ELEMENTS // max(1, math.prod(tensor.shape[1:])))
    first = max(0, (tensor.shape[0] - count) // 2)
    return tensor.rows(first, min(first + count, tensor.shape[0])).float().numpy().tobytes()


def begins_with(weight: Weight, beginning: Weight) -> bool:
    """Whether the first rows of `weight` equal `beginning`, compared in the dtype of `weight`."""
    count, step = beginning.shape[0], max(1, READ_ELEMENTS // beginning.shape[-1])
    return weight.shape[0] >= count and all(
        torch.equal(rows := weight.rows(row, min(row + step, count)), beginning.rows(row, row + step).to(rows.dtype))
        for row in range(0, count, step)
    )
