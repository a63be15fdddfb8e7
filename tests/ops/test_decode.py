"""The ops that decode a token on a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from litlora.batch import Batch, Piece
from litlora.ops import quantised_matmul
from litlora.ops.attention import decode_attention_reference
from litlora.quant.quantise import chosen_format
from tests.ops.test_kernels import compile_for  # noqa: F401
from tests.quant.cases import FORMATS, random_packed

cases = pytest.importorskip("tests.ops.decode_cases")  # It needs Triton.
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


@pytest.mark.slow
def test_the_kernels_equal_their_references_in_the_interpreter():
    # A process of its own, because Triton reads the variable when a kernel is defined.
    command, environment = [sys.executable, "-m", cases.__name__], os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [75, 80, 86, 89, 90])
def test_the_kernels_compile(compile_for, capability):  # noqa: F811
    """Every format is compiled for the cards without tensor cores and for one with them."""
    kernels, dtype = compile_for(capability), torch.float16 if capability == 75 else torch.bfloat16
    for quant in [chosen_format("nf4", 4096), *(FORMATS if capability in (75, 90) else [])]:
        packed, tables, _ = random_packed(quant, 2)
        x, xa = torch.empty(2, quant.inputs, dtype=dtype), torch.empty(2, 48, dtype=dtype)
        for tensor_cores in (False, True) if capability >= 80 else (False,):
            cases.quantised_triton.forward(x, packed, quant, tables, xa, xa, tensor_cores)
            assert ("mma.sync" in kernels[-1].asm["ptx"]) == tensor_cores
    q, angles, cache = torch.empty(1, 32, 128, dtype=dtype), torch.empty(1, 1, 64), torch.empty(1, 8, 4, 128).to(dtype)
    cases.decode_triton.rotate_and_cache(q, q[:, :8], q[:, :8], angles, angles, cache, cache, torch.tensor([0]))
    for gate in cases.GATES:
        cases.decode_triton.gated_activation(q[0], *gate)
    assert max(kernel.metadata.shared for kernel in kernels) <= 48 * 1024
    for heads, size, cap in (
        ((4, 128, None), (2, 256, 50.0), (71, 64, None), (8, 512, None)) if capability >= 80 else ()
    ):
        q, cache = torch.empty(1, heads, size, dtype=dtype), torch.empty(1, 1, 256, size, dtype=dtype)
        cases.decode_triton.decode_attention(q, cache, cache, Batch.of_pieces([Piece([0], 3, 4)]), None, 0.1, cap)
        assert kernels[-1].metadata.shared <= 99 * 1024


@pytest.mark.gpu
@every_dtype
def test_the_kernels_between_the_matmuls_equal_their_references(dtype):
    torch.manual_seed(0)
    for sizes in cases.HEADS:
        cases.check_rotate_and_cache(*sizes, dtype, "cuda")
    cases.check_delta_step(dtype, "cuda")
    for gate in cases.GATES:
        cases.check_activation(gate, dtype, "cuda")
    for sizes in cases.ATTENTIONS if dtype.itemsize == 2 and torch.cuda.get_device_capability()[0] >= 8 else ():
        cases.check_attention(*sizes, dtype, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("quant", [*FORMATS, chosen_format("nf4", 1100)], ids=lambda quant: quant.name)
def test_a_few_tokens_are_multiplied_by_every_format(quant):
    torch.manual_seed(0)
    ampere = torch.cuda.get_device_capability()[0] >= 8
    dtype = torch.bfloat16 if ampere else torch.float16
    cases.check_product(quant, 1, 40, False, dtype, "cuda")
    cases.check_product(quant, 17 if ampere else 2, 40, ampere, dtype, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "dequantises"), [(1, False), (3, False), (33, True)])
def test_no_weight_is_written_dense_for_a_few_tokens(tokens, dequantises, monkeypatch):
    quant, dequantised = chosen_format("nf4", 128), []
    monkeypatch.setattr(quantised_matmul, "dequantise_into", lambda *arguments: dequantised.append(arguments))
    x, packed = torch.ones(tokens, 128).half().cuda(), random_packed(quant, 4)[0].cuda()
    quantised_matmul.forward(x, packed, quant, None, None, None)
    assert bool(dequantised) == dequantises


@pytest.mark.gpu
def test_attention_over_the_cache_is_not_left_to_cudnn():
    batch = Batch.of_pieces([Piece([0], 3, 4), Piece([0], 200, 201)])
    q, k, v = torch.randn(2, 8, 64).half(), torch.randn(2, 2, 256, 64).half(), torch.randn(2, 2, 256, 64).half()
    preferred = [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # As on an H100
    with sdpa_kernel(preferred, set_priority=True), torch.autograd.profiler.profile() as profile:
        ours = decode_attention_reference(q.cuda(), k.cuda(), v.cuda(), batch.to(torch.device("cuda")), None, 0.1, None)
    kernels = {event.name for event in profile.function_events if event.name.startswith("aten::_scaled_dot_product")}
    assert kernels == {"aten::_scaled_dot_product_efficient_attention"}
    cases.assert_close(ours, decode_attention_reference(q.double(), k.double(), v.double(), batch, None, 0.1, None))
