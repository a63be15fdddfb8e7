"""Writes the files in `written/`: one small linear module each, packed by the format's own library.

    python -m tests.quant.write_fixtures

It needs auto_gptq 0.7.1, autoawq 0.2.9, gptqmodel 7.7.0, compressed-tensors 0.21.0 and nvidia-modelopt 0.49.0 on the
path. Their pins conflict with ours and with each other's, so they are no test dependencies. A file's metadata holds its
`quantization_config`, and the digest of the float16 weight that the library dequantises from it.
"""

import hashlib
import importlib.util
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

FOLDER = Path(__file__).with_name("written")
INPUTS, OUTPUTS = 64, 64


def digest(weight):
    return hashlib.sha256((weight.half() + 0).contiguous().numpy().tobytes()).hexdigest()  # Adding 0 turns -0 into 0.


def _without_its_init(*packages):
    """Their top levels import every model class of an older or newer Transformers."""
    for package in packages:
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))


def _on_a_grid(bits, group_size, act_order, lowest_zero):
    group_size = INPUTS if group_size == -1 else group_size
    groups = (torch.randperm(INPUTS) if act_order else torch.arange(INPUTS)) // group_size
    scales = (0.01 + 0.01 * torch.rand(OUTPUTS, INPUTS // group_size)).half().float()
    zeros = torch.randint(lowest_zero, 2**bits, scales.shape).float()
    linear = torch.nn.Linear(INPUTS, OUTPUTS, bias=False)
    linear.weight.data = scales[:, groups] * (torch.randint(2**bits, (OUTPUTS, INPUTS)) - zeros[:, groups])
    return linear, scales, zeros, groups.int()


def _save(name, layer, weight, **config):
    pieces = layer if isinstance(layer, dict) else layer.state_dict()
    tensors = {f"linear.{key}": value.contiguous() for key, value in pieces.items()}
    save_file(tensors, FOLDER / f"{name}.safetensors", {"config": json.dumps(config), "digest": digest(weight)})


def auto_gptq(bits, group_size, desc_act):
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    layer = QuantLinear(bits, group_size, INPUTS, OUTPUTS, False)
    layer.pack(*_on_a_grid(bits, group_size, desc_act, lowest_zero=1))  # It can't write a zero of 0.
    layer.scales = layer.scales.half()
    weight = layer(torch.eye(INPUTS).half()).T
    _save(f"auto_gptq-{bits}", layer, weight, quant_method="gptq", bits=bits, group_size=group_size, desc_act=desc_act)


def gptqmodel(bits, group_size, desc_act, version):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    layer = TorchLinear(bits, group_size, False, desc_act, INPUTS, OUTPUTS, register_buffers=True)
    layer.pack_original(*_on_a_grid(bits, group_size, desc_act, lowest_zero=0))
    weight = layer.dequantize_weight().T
    if version == "gptq":
        convert_gptq_v2_to_v1_format_module(layer, SimpleNamespace(bits=bits, pack_dtype=torch.int32))
    config = {"bits": bits, "group_size": group_size, "desc_act": desc_act, "checkpoint_format": version}
    _save(f"gptqmodel-{version}-{bits}", layer, weight, quant_method="gptq", **config)


def autoawq(group_size):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    linear, scales, zeros, _ = _on_a_grid(4, group_size, False, lowest_zero=0)
    layer = WQLinear_GEMM.from_linear(linear, 4, group_size, scales=scales.T, zeros=zeros.T)
    weight = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, group_size).T
    _save("autoawq", layer, weight, quant_method="awq", bits=4, group_size=group_size, version="GEMM")


COMPRESSED = {  # The format, and the settings of the weights
    "w4": ("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 16}),
    "w4-zeros": ("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}),
    "w8": ("pack-quantized", {"num_bits": 8, "strategy": "channel", "symmetric": False}),
    "int8": ("int-quantized", {"num_bits": 8, "strategy": "channel"}),
    "fp8-tensor": ("float-quantized", {"type": "float", "strategy": "tensor"}),
    "fp8-channel": ("float-quantized", {"type": "float", "strategy": "channel"}),
    "fp8-block": ("float-quantized", {"type": "float", "strategy": "block", "block_structure": [16, 32]}),
    "nvfp4": ("nvfp4-pack-quantized", {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}),
    "mxfp4": ("mxfp4-pack-quantized", {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32}),
}


def compressed_tensors(name):
    """The scales are such that the library's arithmetic in 16 bits rounds nothing that ours keeps."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme

    stored_as, settings = COMPRESSED[name]
    weights = QuantizationArgs(**settings, **({"scale_dtype": torch.uint8} if name == "mxfp4" else {}))
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    shape = {"tensor": (1,), "block": (4, 2)}.get(weights.strategy, (OUTPUTS, INPUTS // (weights.group_size or INPUTS)))
    scales = ((0.5 + torch.rand(shape)) * 2.0 ** (2 - weights.num_bits)).half()
    state = {"weight": torch.randn(OUTPUTS, INPUTS).half(), "weight_scale": scales}
    if name == "nvfp4":
        state["weight_scale"] = (64 * scales).to(torch.float8_e4m3fn).float()
        state["weight_global_scale"] = torch.tensor([64.0])
    if not weights.symmetric:
        state["weight_zero_point"] = torch.randint(-8, 8, shape, dtype=torch.int8)
    compressor = BaseCompressor.get_value_from_registry(stored_as)
    pieces = compressor.compress(state, scheme)
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=stored_as).model_dump(mode="json")
    _save(f"compressed-{name}", pieces, compressor.decompress(pieces, scheme)["weight"], **config)


def modelopt():
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scales, second = NVFP4QTensor.quantize(torch.randn(OUTPUTS, INPUTS), 16)
    weight = packed.dequantize(torch.float32, scale=scales, double_scale=second, block_sizes={-1: 16})
    pieces = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": second}
    _save("modelopt-nvfp4", pieces, weight, quant_method="modelopt", quant_algo="NVFP4")


if __name__ == "__main__":
    _without_its_init("auto_gptq", "awq", "awq.modules", "awq.modules.linear", "gptqmodel", "gptqmodel.models")
    sys.modules["gptqmodel"].DEBUG_ON = False
    torch.manual_seed(0)
    for settings in ((2, 16, False), (3, 32, True), (4, 16, True), (8, -1, False)):
        auto_gptq(*settings)
    for settings in ((4, 32, False, "gptq"), (3, 32, False, "gptq"), (4, 32, True, "gptq_v2")):
        gptqmodel(*settings)
    autoawq(32)
    torch.manual_seed(0)
    for name in COMPRESSED:
        compressed_tensors(name)
    modelopt()
