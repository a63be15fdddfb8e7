import pytest

import litlora

FACTS = {"ash?": "grey", "oak?": "brown bark"}


@pytest.fixture(scope="session")
def overfitted(tied_llama, tmp_path_factory):
    return litlora.finetune_lora(
        tied_llama,
        data=[{"prompt": prompt, "completion": answer} for prompt, answer in FACTS.items()],
        **{"data.val_split_fraction": 0, "train.max_steps": 100, "optimizer.lr": 0.01},
        lora_head=True,
        precision="32-true",
        out_dir=tmp_path_factory.mktemp("overfitted"),
    )
