import os
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from litlora.batch import NO_TARGET
from litlora.ops.log_probs import log_probs, log_probs_reference


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("litlora.ops.log_probs.chunk_rows", lambda *_: 16)


def inputs(vocabulary, adapted):
    targets = torch.randint(vocabulary, (41,))
    targets[:2], targets[5::7] = torch.tensor([0, vocabulary - 1]), NO_TARGET
    adapter = [torch.randn(shape).mul(0.5).requires_grad_() for shape in ((41, 3), (vocabulary, 3))] if adapted else []
    return targets, [torch.randn(41, 24, requires_grad=True), 0.3 * torch.randn(vocabulary, 24), *adapter]


@pytest.mark.parametrize("adapted", [False, True], ids=["frozen", "adapted"])
@pytest.mark.parametrize("vocabulary", [263, 20011])
def test_equals_the_reference(compare, vocabulary, adapted):
    targets, tensors = inputs(vocabulary, adapted)
    compare(
        lambda hidden, weight, *adapter: log_probs(hidden, weight, targets.to(hidden.device), *adapter),
        lambda hidden, weight, *adapter: log_probs_reference(hidden, weight, targets, *adapter),
        *tensors,
    )


def test_no_tensor_holds_the_logits_of_more_than_a_chunk():
    rows = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            if isinstance(result, torch.Tensor) and result.shape[1:] == (263,) and not function.is_view:
                rows.append(len(result))
            return result

    targets, (hidden, weight, *adapter) = inputs(263, adapted=True)
    with Watch():
        log_probs(hidden, weight, targets, *adapter).sum().backward()
    assert max(rows) == 16


INTERPRETED = """
import torch
from litlora.ops.log_probs import softmax_gradient_reference_
from litlora.ops.softmax_triton import softmax_gradient_

torch.manual_seed(0)
for vocabulary, dtype in ((263, torch.float32), (40003, torch.float32), (20011, torch.float16)):
    logits, targets = (4 * torch.randn(4, vocabulary)).to(dtype), torch.tensor([0, vocabulary - 1, 77, -100])
    expected = logits.clone()
    torch.testing.assert_close(softmax_gradient_(logits, targets), softmax_gradient_reference_(expected, targets))
    torch.testing.assert_close(logits, expected)
"""


def test_the_triton_kernel_in_the_interpreter():
    pytest.importorskip("triton")
    # A process of its own, because Triton reads this variable when a kernel is defined.
    subprocess.run([sys.executable, "-c", INTERPRETED], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.parametrize(("capability", "dtype"), [(75, "fp16"), (80, "bf16"), (90, "bf16")])
def test_the_triton_kernel_compiles_for(capability, dtype):
    triton = pytest.importorskip("triton")
    from litlora.ops.softmax_triton import BLOCK, WARPS, softmax_gradient_kernel

    signature = {"logits": f"*{dtype}", "targets": "*i64", "results": "*fp32", "V": "constexpr", "BLOCK": "constexpr"}
    source = triton.compiler.ASTSource(softmax_gradient_kernel, signature, {"V": 128256, "BLOCK": BLOCK})
    kernel = triton.compile(source, triton.backends.compiler.GPUTarget("cuda", capability, 32), {"num_warps": WARPS})
    assert kernel.asm["cubin"] and kernel.metadata.shared <= 48 * 1024
