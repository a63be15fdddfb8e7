import pytest

import litlora
from tests.export.adapters import FACTS


@pytest.fixture(scope="session")
def overfitted(tied_llama, tmp_path_factory):
    """A run that has learned FACTS, with the tied head among its adapters."""
    return litlora.finetune_lora(
        tied_llama,
        data=[{"prompt": prompt, "completion": answer} for prompt, answer in FACTS.items()],
        **{"data.val_split_fraction": 0, "train.max_steps": 100, "optimizer.lr": 0.01},
        lora_head=True,
        precision="32-true",
        accelerator="cpu",
        out_dir=tmp_path_factory.mktemp("overfitted"),
    )
