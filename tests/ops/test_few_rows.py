import pytest
import torch

from litlora.ops.matmul import exact_product


@pytest.mark.parametrize("rows", [1, 2, 6, 7, 24, 25, 65])
def test_each_way_to_multiply_a_few_tokens_gives_the_product(rows):
    generator = torch.Generator().manual_seed(0)
    x, weight, xa, b = (
        torch.randn(size, generator=generator) for size in [(rows, 256), (2**16, 128), (rows, 2), (2**16, 2)]
    )
    x = x[:, ::2]
    for adapter, added in [((None, None), 0), ((xa, b), xa @ b.T)]:
        y = exact_product(x, weight, *adapter)
        assert y.is_contiguous() and torch.allclose(y, x @ weight.T + added, atol=1e-4)
