import torch

from litlora.model.config import Dtypes, LoRAConfig
from litlora.model.lora import LoRALinear


@torch.no_grad()
def test_an_adapted_layer_does_not_reuse_an_unadapted_ones_compiled_code():
    """As in validation under `lora_layers`, where nothing else tells the blocks' inputs apart."""
    torch.manual_seed(0)
    x = torch.randn(3, 4)
    for parts in (frozenset(), frozenset({"up"})):
        layer = LoRALinear(4, {"up": 4}, False, LoRAConfig(parts, rank=2, alpha=2), Dtypes())
        for parameter in layer.parameters():
            parameter.normal_()
        torch.testing.assert_close(torch.compile(layer.forward, backend="eager", fullgraph=True)(x), layer(x))
