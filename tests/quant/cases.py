"""One module's weight in each format, as its library writes it and as that library dequantises it."""

import json
from types import SimpleNamespace

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from litlora.checkpoint.quantised import read_scheme
from litlora.checkpoint.tensors import list_tensors
from litlora.quant.format import QuantFormat

BNB = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def read_module(path, config=None):
    if config is None:
        with safe_open(path, "pt") as file:
            config = json.loads(file.metadata()["config"])
    return read_scheme(path.parent, {"quantization_config": config}).weights(list_tensors(path))["linear.weight"]


def saved_module(folder, tensors, config):
    save_file({f"linear.{name}": value.contiguous() for name, value in tensors.items()}, folder / "module.safetensors")
    return read_module(folder / "module.safetensors", config)


def bnb_module(weight, double, **settings):
    import bitsandbytes.functional as bnb

    codes, state = bnb.quantize_4bit(weight, quant_type="nf4", compress_statistics=double, **settings)
    tensors = {"weight": codes} | {f"weight.{name}": value for name, value in state.as_dict(packed=True).items()}
    with torch.compiler.set_stance("force_eager"):  # It would compile for some shapes.
        return tensors, bnb.dequantize_4bit(codes, state)


def fp8_module(weight, block, scale_fmt="float"):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt))
    codes, scales = Fp8Quantize(quantizer).convert({"linear.weight": weight}).values()
    dense = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
    return {"weight": codes, "weight_scale_inv": scales}, dense


# Every branch of the kernel, on sizes that words, groups and tiles don't divide.
FORMATS = [
    QuantFormat(300, "nf4", 4, 64, "uint8", run=5),
    QuantFormat(320, "nf4", 4, 64, "uint8", run=3, tabled=True),
    QuantFormat(43, "nf4", 4, 1),
    QuantFormat(300, "integer", 8, 300),
    QuantFormat(384, "integer", 4, 128, "float16"),
    QuantFormat(288, "integer", 2, 96, "float16"),
    QuantFormat(288, "integer", 4, 32, "float16", tabled=True),
    QuantFormat(301, "fp8", 8, 128),
    QuantFormat(288, "fp4", 4, 32, "uint8", run=9, levels="e8m0"),
]


def random_packed(quant, rows, modules=3):
    """Packed rows, their tables, and the weight that they stand for, worked out one field at a time."""
    from litlora.quant.format import code_values, pack_codes, scale_levels

    codes = torch.randint(127 if quant.values == "fp8" else 2**quant.bits, (rows, quant.inputs))  # 127 is a NaN.
    table, earlier = torch.randint(modules, (rows,)), torch.randint(quant.run or 1, (rows,)) * quant.tabled
    fields = {"codes": pack_codes(codes, quant.bits), "tag": torch.stack([table, earlier], 1)}
    groups, tables = (torch.arange(quant.inputs) // quant.group).expand(rows, -1), None
    scales = fields["scales"] = (torch.rand(rows, quant.groups) / 2**quant.bits).half()
    if quant.shuffled:
        tables = torch.randint(quant.groups, (modules, quant.inputs), dtype=torch.int16)
        groups = tables[table].long()
    if quant.nested:
        levels = fields["scales"] = torch.randint(256, scales.shape)
        if quant.levels == "e8m0":
            levels = fields["scales"] = 120 + levels % 6
        second, offset = fields["second_scales"], fields["offset"] = torch.rand(rows, quant.runs), torch.rand(rows, 1)
        tables = torch.rand(modules, 256) if quant.tabled else None
        scales = tables[table[:, None], levels] if quant.tabled else scale_levels(codes.device, quant.levels)[levels]
        scales = scales * second.gather(1, (earlier[:, None] + torch.arange(quant.groups)) // quant.run) + offset
    zeros = fields["zeros"] = torch.randint(2**quant.bits, scales.shape) * (quant.values == "integer")
    dense = (code_values(quant.values, codes.device)[codes] - zeros.gather(1, groups)) * scales.gather(1, groups)
    return quant.join(**fields), tables, dense
