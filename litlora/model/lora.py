"""The model's linear layer, with LoRA built in."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from litlora.model.config import Dtypes, LoRAConfig
from litlora.ops import eight_bit, quantised_matmul, row_norms
from litlora.ops.dropout import KEY_RANGE, keyed_dropout
from litlora.ops.matmul import TrainedAdapters, adapted_matmul, frozen_matmul, trained_matmul
from litlora.quant.format import QuantFormat
from litlora.quant.quantise import quantise

_SMALLEST_NORM = 1e-12  # A row of zeros stays zero.


def frozen(*shape: int, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False)


@dataclass
class LayerAdapter:
    """An adapter that does not train, for a layer to run in place of its own. With no `parts`, it adapts nothing."""

    parts: Mapping[str, int]
    cast: tuple[Tensor, Tensor] | None = None  # A and B as the matmuls read them. None: the layer's own parameters
    magnitude: Tensor | None = None  # DoRA's, beside `cast`
    gain: Tensor | None = None  # Made from it in the first forward pass, since only there a sharded weight is whole


class LoRALinear(nn.Module):
    """Projections that share an input, stacked into one frozen matmul. Each adapted part has its own A and B.

    `lora_a` and `lora_b` stack those of the adapted parts along their rows, as `weight` stacks all parts. So does
    DoRA's `magnitude`, the norm that each row of the adapted weight is scaled to.

    Inside `switched_to`, a layer runs another adapter. So a forward pass asks `has_adapter`, `has_gain`, `_a`, `_b` and
    `_gain`, and does not read the parameters itself.
    """

    reads_cast = True  # Whether the forward pass has a use for `cast`
    cast: tuple[Tensor, Tensor] | None = None  # `lora_a` and `_scaled_b()`, while `CastAdapters` keeps them
    switched: LayerAdapter | None = None
    channel_keys: Tensor
    tables: Tensor | None  # One per part, where the quantisation format has them. They come from the checkpoint

    def __init__(
        self, inputs: int, parts: dict[str, int], bias: bool, lora: LoRAConfig, dtypes: Dtypes, ends_block: bool = False
    ) -> None:
        super().__init__()
        self.inputs, self.parts = inputs, parts
        self.dtype, self.arithmetic, self.ends_block = dtypes.weights, dtypes.matmul, ends_block
        self.adapted = {name: rows for name, rows in parts.items() if name in lora.parts}
        self.rank, self.scale, self.dropout = lora.rank, lora.scale, lora.dropout
        outputs = sum(parts.values())
        edges = zip(parts, itertools.pairwise(itertools.accumulate(parts.values(), initial=0)), strict=True)
        self.adapted_spans = [span for name, span in edges if name in self.adapted]  # Their first and end rows
        self._blocks = tuple(itertools.chain(*self.adapted_spans)) if len(parts) > 1 else None
        if self.arithmetic == "exact":
            self.weight = frozen(outputs, inputs, dtype=self.dtype)
        else:
            self.weight = frozen(outputs, eight_bit.packed_width(inputs), dtype=torch.float32)
        self.quant_format: QuantFormat | None = None
        self.register_buffer("tables", None, persistent=False)
        self.bias = frozen(outputs, dtype=self.dtype) if bias else None
        if self.adapted:
            self.lora_a = nn.Parameter(torch.empty(len(self.adapted) * lora.rank, inputs, dtype=torch.float32))
            self.lora_b = nn.Parameter(torch.empty(sum(self.adapted.values()), lora.rank, dtype=torch.float32))
            keys = torch.empty(len(self.adapted), inputs, dtype=torch.int64)
            self.register_buffer("channel_keys", keys, persistent=False)
        self.magnitude = None
        if self.adapted and lora.dora:
            self.magnitude = nn.Parameter(torch.empty(len(self.lora_b), dtype=torch.float32))
            self.ends_block = False  # The magnitudes' gradient reads the product.

    @property
    def active_outputs(self) -> int:
        """The rows of the weight that one token is multiplied by."""
        return sum(self.parts.values())

    @property
    def has_adapter(self) -> bool:
        # Dynamo puts no guard on `bool` of a dict, so an adapted block would reuse an unadapted one's compiled code.
        return len(self.adapted if self.switched is None else self.switched.parts) > 0

    @property
    def has_gain(self) -> bool:
        return self._magnitude() is not None

    def store_as(self, quant: QuantFormat) -> None:
        """Hold the weight quantised. For a layer on the meta device."""
        self.quant_format, self.arithmetic = quant, quant.name
        with self.weight.device:
            self.weight = frozen(len(self.weight), quant.starts["end"], dtype=torch.float32)
        self.tables = quant.empty_tables(len(self.parts), self.weight.device)

    def pack(self, rows: Tensor) -> Tensor:
        """Dense rows, as `weight` holds them."""
        if self.quant_format is not None:
            return quantise(rows, self.quant_format)
        return rows if self.arithmetic == "exact" else eight_bit.pack(rows, self.arithmetic)

    def workspace_bytes(self, device_type: str) -> int:
        """The temporary memory for dequantising the weight and for DoRA's norms, whatever the number of tokens."""
        outputs = sum(self.parts.values())
        norms = 0 if self.magnitude is None else row_norms.workspace_bytes(outputs, self.inputs, device_type)
        if self.quant_format is None:
            return norms
        return max(norms, quantised_matmul.workspace_bytes(self.quant_format, outputs, self.dtype, device_type))

    def initial_values(self, seed: int, name: str) -> dict[str, Tensor]:
        """A as PEFT draws it, B at zero, and dropout's keys. Each part's depend on the seed and its name alone."""
        inputs, a, keys = self.inputs, [], []
        for part in self.adapted:
            digest = hashlib.blake2b(f"{seed} {name} {part}".encode(), digest_size=7).digest()
            generator = torch.Generator().manual_seed(int.from_bytes(digest, "little"))
            a.append((2 * torch.rand(self.rank, inputs, generator=generator) - 1) * inputs**-0.5)
            keys.append(torch.randint(KEY_RANGE, (inputs,), generator=generator) | 1)
        return {"lora_a": torch.cat(a), "lora_b": torch.zeros(self.lora_b.shape), "channel_keys": torch.stack(keys)}

    @torch.no_grad()
    def frozen_adapter(self, values: Mapping[str, Tensor]) -> LayerAdapter:
        """The adapter that this layer would be with these unsharded values as its trained parameters."""
        own = dict(self._parameters)
        self._parameters.update(values)  # type: ignore[arg-type]
        try:
            a, b = self._a().detach(), self._scaled_b()
        finally:
            self._parameters.update(own)
        if b.is_cpu and self.reads_cast and self.arithmetic == "exact":
            b = b.T.contiguous().T  # For one token, a CPU is twice as fast with a few long rows.
        return LayerAdapter(self.adapted, (a, b), values.get("magnitude"))

    def forward(self, x: Tensor, dropout_keys: Tensor | None = None) -> Tensor:  # (T, in) -> (T, out)
        if self.weight.requires_grad:
            return trained_matmul(x, self.weight, self.bias, self.ends_block)
        how = self.arithmetic, self.ends_block, self.tables
        if self.has_adapter and dropout_keys is None:
            trained = None
            if torch.is_grad_enabled():
                trained = TrainedAdapters(self.lora_a, self._trained_b(), self.scale, self._blocks)
            a, b = self._cast()
            y = adapted_matmul(x, self.weight, a, b, *how, trained)
        else:
            xa, scaled_b = self._xa_and_b(x, dropout_keys)
            y = frozen_matmul(x, self.weight, xa, scaled_b, *how)
        if self.has_gain:
            y = torch.addcmul(y, y, self._gain())
        return y if self.bias is None else y + self.bias

    def adapted_rows(self, rows: Tensor) -> Tensor:  # (out, ...) -> (rows of the adapted parts, ...)
        return self._rows_of(self.adapted, rows)

    def _rows_of(self, parts: Mapping[str, int], rows: Tensor) -> Tensor:
        pieces = zip(self.parts, rows.split(list(self.parts.values())), strict=True)
        return torch.cat([piece for name, piece in pieces if name in parts])

    def _cast(self) -> tuple[Tensor, Tensor]:
        """A and `_scaled_b()` as the matmuls read them, with no gradient."""
        return self._switched_cast() or self.cast or (self._a().detach(), self._scaled_b().detach())

    def _switched_cast(self) -> tuple[Tensor, Tensor] | None:
        return None if self.switched is None else self.switched.cast

    def _a(self) -> Tensor:
        return cast[0] if (cast := self._switched_cast()) else self.lora_a.to(self.dtype)

    def _b(self) -> Tensor:
        return cast[1] if (cast := self._switched_cast()) else self._scaled_b()

    def _magnitude(self) -> Tensor | None:
        if self.switched is None or (self.switched.parts and self.switched.cast is None):
            return self.magnitude
        return self.switched.magnitude

    def _trained_b(self) -> Tensor:
        return self.lora_b

    def _gain(self) -> Tensor:  # (out,): what DoRA multiplies each output by, less 1, which 16 bits hold more finely
        other, magnitude = self.switched, self._magnitude()
        assert magnitude is not None
        if other is not None and other.gain is not None:
            return other.gain
        adapted = self.adapted if other is None else other.parts
        norms = row_norms.row_norms(self.weight, *self._cast(), self.arithmetic, self.tables)
        gain = (magnitude / self._rows_of(adapted, norms).clamp(min=_SMALLEST_NORM) - 1).to(self.dtype)
        gains = dict(zip(adapted, gain.split(list(adapted.values())), strict=True))
        gain = torch.cat([gains[name] if name in gains else gain.new_zeros(n) for name, n in self.parts.items()])
        if other is not None and not torch.compiler.is_compiling():
            other.gain = gain
        return gain

    def _xa_and_b(self, x: Tensor, dropout_keys: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        return (self._xa(x, dropout_keys), self._b()) if self.has_adapter else (None, None)

    def _xa(self, x: Tensor, dropout_keys: Tensor | None) -> Tensor:  # (T, in) -> (T, R)
        a = self._a()
        if dropout_keys is None:
            return x @ a.T
        xas = [
            keyed_dropout(x, dropout_keys, channel_keys, self.dropout) @ part.T
            for part, channel_keys in zip(a.split(self.rank), self.channel_keys.unbind(), strict=True)
        ]
        return torch.cat(xas, 1) / (1 - self.dropout)

    def _scaled_b(self) -> Tensor:  # (out, R): every B, scaled, at its own part's rows and columns
        b = (self._trained_b() * self.scale).to(self.dtype)
        if len(self.parts) == 1:
            return b
        own = dict(zip(self.adapted, b.split(list(self.adapted.values())), strict=True))
        return torch.block_diag(*(own[name] if name in own else b.new_empty(n, 0) for name, n in self.parts.items()))


class FusedLinear(LoRALinear):
    """Projections that the checkpoint stores as one module, and to which PEFT therefore gives one adapter.

    They are one part, with its rows in the checkpoint's order: each of `groups` has some rows of every projection.
    """

    def __init__(
        self,
        inputs: int,
        projections: dict[str, int],
        bias: bool,
        lora: LoRAConfig,
        dtypes: Dtypes,
        part: str,
        groups: int = 1,
    ) -> None:
        chosen = [part in lora.parts or name in lora.parts for name in projections]
        lora = replace(lora, parts=frozenset([part] if any(chosen) else []))
        super().__init__(inputs, {part: sum(projections.values())}, bias, lora, dtypes)
        self._chosen, self._groups, self._rows = chosen, groups, [rows // groups for rows in projections.values()]

    def _train_only_chosen(self, rows: Tensor) -> Tensor:  # (out, ...)
        """Projections that are not to be adapted get no gradient, so their rows of B stay at zero."""
        if all(self._chosen):
            return rows
        pieces = rows.unflatten(0, (self._groups, -1)).split(self._rows, 1)
        kept = [piece if chosen else piece.detach() for piece, chosen in zip(pieces, self._chosen, strict=True)]
        return torch.cat(kept, 1).flatten(0, 1)

    def _trained_b(self) -> Tensor:
        return self._train_only_chosen(self.lora_b)

    def _gain(self) -> Tensor:
        return self._train_only_chosen(super()._gain())


def linear_layers(module: nn.Module) -> list[LoRALinear]:
    return [layer for layer in module.modules() if isinstance(layer, LoRALinear)]


@contextmanager
def switched_to(adapters: Mapping[LoRALinear, LayerAdapter]) -> Iterator[None]:
    """Make layers run these adapters. It is for forward passes without gradients or dropout.

    No module or parameter changes, so FSDP sees nothing of it, and compiled code has one more variant.
    """
    for layer, adapter in adapters.items():
        vars(layer)["switched"] = adapter  # A module's own `__setattr__` is slow, and this runs for every token.
    try:
        yield
    finally:
        for layer in adapters:
            del vars(layer)["switched"]


class CastAdapters:
    """Keeps the adapters of a module's layers as the matmuls read them, so that no forward pass casts them again.

    The copies have fixed addresses, as CUDA graphs require. Call `refresh` whenever the adapters have changed.
    """

    def __init__(self, module: nn.Module) -> None:
        alike: dict[object, list[LoRALinear]] = defaultdict(list)
        for layer in linear_layers(module):
            if layer.adapted and layer.reads_cast:
                shapes = layer.lora_a.shape, len(layer.weight), *layer.adapted_spans
                alike[layer.lora_a.device, layer.scale, shapes].append(layer)
        self._stacks = []  # Alike layers are cast together, in a few kernels for the whole model.
        for layers in alike.values():
            first, (ranks, inputs) = layers[0], layers[0].lora_a.shape
            a_stack = first.lora_a.new_empty((len(layers), ranks, inputs), dtype=first.dtype)
            b_stack = a_stack.new_zeros(len(layers), len(first.weight), ranks)
            self._stacks.append((layers, a_stack, b_stack))
            for layer, a, b in zip(layers, a_stack, b_stack, strict=True):
                layer.cast = a.detach(), b.detach()
        self.refresh()

    @torch.no_grad()
    def refresh(self) -> None:
        for layers, a_stack, b_stack in self._stacks:
            first = layers[0]
            a_stack.copy_(torch.stack([layer.lora_a for layer in layers]))
            parts = torch.stack([layer.lora_b for layer in layers]).split(list(first.adapted.values()), 1)
            columns = b_stack.split(first.rank, 2)
            for part, own, (start, end) in zip(parts, columns, first.adapted_spans, strict=True):
                torch.mul(part, first.scale, out=own[:, start:end])

    def release(self) -> None:
        for layers, _, _ in self._stacks:
            for layer in layers:
                layer.cast = None
        self._stacks = []
