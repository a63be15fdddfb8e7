"""Random weights for the checks, in each layer's own storage format."""

import torch
from torch import Tensor, nn

from litlora.model.fast_path_checks.case import DISTINCT_ROWS, Case, repeated
from litlora.model.lora import LoRALinear
from litlora.ops.dropout import KEY_RANGE
from litlora.quant.format import scale_levels


def randomise(case: Case, module: nn.Module) -> None:
    for seed, (name, tensor) in enumerate(module.named_parameters(recurse=False)):
        if isinstance(module, LoRALinear) and name == "weight":
            tensor.copy_(random_weight(case, module, len(tensor)))
        elif tensor.dim() == 1:
            mean = name != "bias" and getattr(module, "kind", None) != "offset_rms"  # That norm adds the 1 itself.
            tensor.copy_(mean + case.random(1, len(tensor), seed=seed, scale=0.1)[0])
        else:  # An adapter's output must be about as large as the frozen weight's, so that an error in either shows.
            size = 0.5 / module.scale if isinstance(module, LoRALinear) and name == "lora_b" else 1
            tensor.copy_(case.random(*tensor.shape, seed=seed, scale=size * tensor.shape[-1] ** -0.5))
    if isinstance(module, LoRALinear):
        module.tables = random_tables(case, module)
        if module.adapted:
            shape, generator = module.channel_keys.shape, torch.Generator().manual_seed(0)
            module.channel_keys.copy_(torch.randint(KEY_RANGE, shape, generator=generator) | 1)


def random_weight(case: Case, layer: LoRALinear, rows: int) -> Tensor:
    """In the layer's storage format, scaled to keep its outputs near 1."""
    quant_format, size = layer.quant_format, layer.inputs**-0.5
    generator = torch.Generator().manual_seed(len(layer.weight))
    if quant_format is None:
        held = layer.pack(size * torch.randn(min(rows, 4 * DISTINCT_ROWS + 1), layer.inputs, generator=generator))
        return repeated(held.to(layer.weight.dtype).to(case.device), rows)
    size /= {"integer": 2**quant_format.bits / 4, "nf4": 0.5, "fp4": 3, "fp8": 64}[quant_format.values]
    fields = {}
    for name, (dtype, count) in quant_format.fields.items():
        shape = min(rows, 4 * DISTINCT_ROWS + 1), count
        if name == "zeros":
            fields[name] = 2 ** (quant_format.bits - 1) - torch.randint(2, shape, generator=generator)
        elif name == "scales" and quant_format.levels != "dynamic":  # Most of their codes are huge or tiny.
            one = (scale_levels(torch.device("cpu"), quant_format.levels) == 1).nonzero().item()
            fields[name] = one - torch.randint(2, shape, generator=generator)
        elif dtype == torch.uint8:  # With that bit set, an FP8 code could be NaN.
            mask = 0xF7 if quant_format.values == "fp8" else 0xFF
            fields[name] = torch.randint(256, shape, generator=generator) & mask
        else:
            fields[name] = size * (0.5 + torch.rand(shape, generator=generator)) * (name != "tag")
    return repeated(quant_format.join(**fields).to(case.device), rows)


def random_tables(case: Case, layer: LoRALinear) -> Tensor | None:
    if layer.quant_format is None or layer.tables is None:
        return None
    nested, groups = layer.quant_format.nested, layer.quant_format.groups
    table = torch.linspace(-0.5, 0.5, 256) if nested else torch.arange(layer.inputs) % groups
    return table.to(layer.tables.dtype).expand(layer.tables.shape).contiguous().to(case.device)
