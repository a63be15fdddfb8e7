import pytest
from peft import LoraConfig, get_peft_model

from tests import oracles


@pytest.fixture(scope="session")
def peft_adapters(untied_qwen, tmp_path_factory):
    """Two of different ranks and targets, each with PEFT's model."""
    written = []
    for rank, targets in ((3, ["k_proj", "down_proj"]), (5, ["q_proj", "v_proj", "up_proj", "lm_head"])):
        config = LoraConfig(r=rank, lora_alpha=7, target_modules=targets, init_lora_weights=False)
        model, folder = get_peft_model(oracles.transformers_model(untied_qwen), config), tmp_path_factory.mktemp("peft")
        model.save_pretrained(folder, save_embedding_layers=False)
        written.append((folder, model))
    return written
