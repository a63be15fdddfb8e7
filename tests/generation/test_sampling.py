import pytest
import torch

from litlora.generation.sampling import Sampler, sample
from litlora.options.inference import SamplingOptions


@pytest.mark.parametrize("top_p", [0.5, 0.95])
def test_a_nucleus_of_any_width_is_sampled_as_from_the_sorted_vocabulary(top_p):
    logits = torch.randn(24, 2000, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.1, 6, 24)[:, None]

    def drawn(rows, **more):
        options = SamplingOptions(temperature=1, top_p=top_p, seed=0, **more)
        return sample(logits[rows], [Sampler(options, [0], row) for row in rows])

    rows = list(range(24))
    assert drawn(rows) == drawn(rows, top_k=2000) == [drawn([row])[0] for row in rows]
