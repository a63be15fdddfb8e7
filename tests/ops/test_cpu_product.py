import pytest
import torch

from litlora.ops import matmul
from litlora.ops.matmul import exact_product


@pytest.mark.parametrize("cpu", [None, "_IS_AVX2", "_IS_AMD_AVX512"])
@pytest.mark.parametrize("rows", [1, 2, 6, 7, 24, 25, 65])
def test_each_way_to_multiply_gives_the_product(rows, cpu, monkeypatch):
    if cpu and not torch.backends.mkldnn.is_available():
        pytest.skip("This build of torch has no oneDNN.")
    for name in ("_IS_AVX2", "_IS_AMD_AVX512"):
        monkeypatch.setattr(matmul, name, name == cpu)
    generator = torch.Generator().manual_seed(0)
    x, weight, xa, b = (
        torch.randn(size, generator=generator) for size in [(rows, 256), (2**16, 128), (rows, 2), (2**16, 2)]
    )
    x = x[:, ::2]
    for adapter, added in [((None, None), 0), ((xa, b), xa @ b.T)]:
        y = exact_product(x, weight, *adapter)
        assert y.is_contiguous() and torch.allclose(y, x @ weight.T + added, atol=1e-4)
    transposed = weight[:4096].T.contiguous().T  # As the backward pass reads it
    assert torch.allclose(exact_product(x, transposed, None, None), x @ transposed.T, atol=1e-4)
