"""Checkpoints and recipes that a release wrote. If these fail, fix the code and not the files."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import litlora
from litlora.runs.state import FORMAT
from tests.runs import adapter_of

STORED = Path(__file__).parents[1] / "stored"
CHECKPOINT = Path("run/step-000004")


@pytest.fixture(params=[*range(1, FORMAT + 1), "1-spectral", "1-dpo"], autouse=True)
def inside_a_copy(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / f"format-{request.param}", tmp_path / "stored"))


@pytest.mark.parametrize("resume", [True, False], ids=["resumed", "repeated"])
def test_the_stored_recipe_arrives_at_the_stored_result(resume, capsys):
    result = litlora.finetune_lora(config=CHECKPOINT / "hyperparameters.yaml", resume=resume)
    assert ("Resuming from" in capsys.readouterr().out) == resume
    expected = json.loads(Path("expected/losses.json").read_text())
    assert [*result.train_loss, result.val_loss] == pytest.approx([*expected["train_loss"], expected["val_loss"]], 1e-5)
    torch.testing.assert_close(adapter_of(result), load_file("expected/adapter_model.safetensors"), atol=5e-5, rtol=0)


def test_the_stored_checkpoint_loads_as_an_adapter():
    model = litlora.load(CHECKPOINT, accelerator="cpu", precision="32-true").model
    assert "head" in model.adapted_layers()
