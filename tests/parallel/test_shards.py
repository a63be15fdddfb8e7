import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

from litlora.checkpoint.folder import Checkpoint
from litlora.model.config import Dtypes, LoRAConfig
from litlora.parallel.launch import launch
from litlora.parallel.shards import load_frozen
from litlora.parallel.wrap import shard
from litlora.train.memory import peak_bytes, used_bytes
from tests import tiny


def growth_while_loading(checkpoint, report):
    model = checkpoint.empty_model(LoRAConfig(), Dtypes.of("bf16-true"))
    shard(model, init_device_mesh("cpu", (3,)), "block")
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = used_bytes(tiny.CPU)
    load_frozen(model, checkpoint, tiny.CPU)
    growth = torch.tensor(peak_bytes(tiny.CPU) - before)
    torch.distributed.all_reduce(growth, torch.distributed.ReduceOp.MAX)
    return growth.item()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_rank_holds_little_more_than_its_share_while_loading(smollm2):
    whole = (smollm2 / "model.safetensors").stat().st_size
    growth = launch(growth_while_loading, Checkpoint.open(str(smollm2)).with_weights(), 3, "cpu", print)
    assert 0.3 < growth / whole < 0.45
