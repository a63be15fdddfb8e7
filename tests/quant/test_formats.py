"""Each format against its own library."""

import itertools
import json

import pytest
import torch
from safetensors import safe_open

from litlora.ops.dequantise import dequantise
from litlora.quant.format import pack_codes, scale_levels
from litlora.quant.quantise import chosen_format, quantise
from tests import tiny
from tests.quant.cases import BNB, bnb_module, fp8_module, read_module, saved_module
from tests.quant.write_fixtures import FOLDER, digest


def in_uneven_pieces(stored):
    edges = [0, 1, 6, 37, stored.shape[0]]
    return torch.cat([stored.rows(start, stop) for start, stop in itertools.pairwise(edges)])


def uneven_weight(*shape):
    torch.manual_seed(0)
    return torch.randn(shape) * (0.02 + torch.rand(shape[0], 1))


@pytest.mark.parametrize("path", sorted(FOLDER.iterdir()), ids=lambda path: path.stem)
def test_a_module_equals_what_its_own_library_dequantises(path):
    with safe_open(path, "pt") as file:
        assert digest(in_uneven_pieces(read_module(path))) == file.metadata()["digest"]


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((300, 128), {}),
        ((100, 448), {"quant_storage": torch.bfloat16}),  # Runs of scales end within rows.
        ((40, 17088), {}),  # A row has a part in three runs.
        ((601, 43), {}),  # Rows begin within a byte.
        ((1400, 28), {"blocksize": 128}),
    ],
)
def test_nf4_checkpoints_equal_bitsandbytes(shape, settings, double, tmp_path):
    pytest.importorskip("bitsandbytes")
    tensors, expected = bnb_module(uneven_weight(*shape), double, **settings)
    assert torch.equal(in_uneven_pieces(saved_module(tmp_path, tensors, BNB)), expected)


@pytest.mark.parametrize(("scale_fmt", "stored_as"), [("float", None), ("ue8m0", None), ("ue8m0", torch.uint8)])
def test_fp8_equals_transformers_with_partial_blocks_too(scale_fmt, stored_as, tmp_path):
    tensors, expected = fp8_module(uneven_weight(48, 96), (16, 32), scale_fmt)
    scales = tensors["weight_scale_inv"]
    tensors = {"weight": tensors["weight"][:41, :71], "weight_scale_inv": scales.view(stored_as or scales.dtype)}
    stored = saved_module(tmp_path, tensors, {"quant_method": "fp8", "weight_block_size": [16, 32]})
    assert torch.equal(in_uneven_pieces(stored), expected[:41, :71])


@pytest.mark.parametrize(
    ("piece", "shape"), [("weight_scale_inv", ()), ("weight_scale", (1,)), ("weight_scale", (41, 1))]
)
def test_fp8_with_one_scale_or_one_for_each_row_equals_codes_times_scales(piece, shape, tmp_path):
    codes, scales = uneven_weight(41, 71).to(torch.float8_e4m3fn), torch.rand(shape).bfloat16()
    tensors, config = {"weight": codes, piece: scales}, {"quant_method": "fp8"}
    assert torch.equal(in_uneven_pieces(saved_module(tmp_path, tensors, config)), codes.float() * scales.float())


def test_compressed_tensors_in_activation_order_take_each_inputs_own_group(tmp_path):
    with safe_open(FOLDER / "compressed-w4.safetensors", "pt") as file:
        tensors = {key.removeprefix("linear."): file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        config = json.loads(file.metadata()["config"])
    scales, order = tensors["weight_scale"].float(), torch.randperm(64, dtype=torch.int32) // 16
    codes = in_uneven_pieces(read_module(FOLDER / "compressed-w4.safetensors")) / scales.repeat_interleave(16, 1)
    found = in_uneven_pieces(saved_module(tmp_path, tensors | {"weight_g_idx": order}, config))
    assert torch.equal(found, codes * scales[:, order])


def round_trip(weight, quantize):
    quant = chosen_format(quantize, weight.shape[1])
    return dequantise(quantise(weight, quant), quant.name, None, torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_quantising_to_nf4_gives_bitsandbytes_codes_and_error(dtype):
    bnb = pytest.importorskip("bitsandbytes.functional")
    weight, quant = uneven_weight(64, 4096).to(dtype), chosen_format("nf4", 4096)
    weight[3, :128] = 0
    tensors, double = bnb_module(weight.float(), double=True)
    pairs = tensors["weight"].view(64, -1)
    expected_codes = pack_codes(torch.stack([pairs >> 4, pairs & 15], 2).flatten(1), 4)
    assert torch.equal(quant.field(quantise(weight, quant), "codes"), expected_codes)
    assert torch.equal(round_trip(weight, "bnb.nf4"), bnb_module(weight.float(), double=False)[1])
    assert (round_trip(weight, "nf4") - weight).norm() < 1.001 * (double - weight).norm()
    torch.testing.assert_close(scale_levels(tiny.CPU), bnb.create_dynamic_map(), rtol=1e-6, atol=0)


def test_quantising_to_int8_gives_bitsandbytes_codes():
    bnb = pytest.importorskip("bitsandbytes.functional")
    weight, quant = uneven_weight(64, 301).half(), chosen_format("int8", 301)
    codes, tops, _ = bnb.int8_vectorwise_quant(weight)
    assert torch.equal(quant.field(quantise(weight, quant), "codes").int() - 128, codes.int())
    torch.testing.assert_close(round_trip(weight, "int8"), bnb.int8_vectorwise_dequant(codes, tops))


@pytest.mark.parametrize(("quantize", "error"), [("nf4", 0.1), ("bnb.nf4", 0.1), ("int8", 0.01)])
@pytest.mark.parametrize("inputs", [1, 28, 43, 200])
def test_a_row_is_quantised_by_itself_at_any_width(quantize, error, inputs):
    weight, quant = uneven_weight(20, inputs), chosen_format(quantize, inputs)
    weight[5] = 0
    pieces = torch.cat([quantise(rows, quant) for rows in weight.split([1, 7, 12])])
    assert torch.equal(pieces.view(torch.int32), quantise(weight, quant).view(torch.int32))
    assert (round_trip(weight, quantize) - weight).norm() < error * weight.norm()
    assert not round_trip(weight, quantize)[5].any()
