"""Store a checkpoint of today's format, which later releases must resume: `python -m tests.stored.make [spectral|dpo]`.

Run it when the format's number goes up, and keep the older folders. A folder that was released never changes.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import litlora
from litlora.runs.state import FORMAT
from tests import tiny
from tests.objectives.cases import pairs


def main(*variant):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        tiny.write_checkpoint(folder / "model", hidden_size=12, intermediate_size=10, num_hidden_layers=2, head_dim=4)
        data, objective = tiny.write_rows(folder / "train.jsonl", 12), "dpo" if "dpo" in variant else "sft"
        if objective == "dpo":
            data.write_text("".join(json.dumps(row) + "\n" for row in pairs(12)))
        result = litlora.finetune_lora(
            folder / "model",
            data={"path": data, "val_split_fraction": 0.25},
            objective=objective,
            out_dir=folder / "run",
            accelerator="cpu",
            precision="32-true",
            lora_r=2,
            lora_dropout=0.1,
            lora_head=True,
            train={"max_steps": 6, "global_batch_size": 4, "save_interval": 4},
            optimizer={} if variant else {"lr": 0.01},
        )
        (folder / "expected").mkdir()
        (result.adapter_dir / "adapter_model.safetensors").rename(folder / "expected/adapter_model.safetensors")
        losses = {"train_loss": result.train_loss, "val_loss": result.val_loss}
        (folder / "expected/losses.json").write_text(json.dumps(losses) + "\n")

        stored = Path(__file__).with_name("-".join(["format", str(FORMAT), *variant]))
        shutil.rmtree(stored, ignore_errors=True)
        later = shutil.ignore_patterns("final", "summary.json", "report.html", "csv", ".*")  # As if killed in step 5
        shutil.copytree(folder, stored, ignore=later)
        for path in stored.rglob("*"):
            if path.suffix in (".json", ".yaml"):  # Tests open the recipe from inside a copy of the folder.
                path.write_text(path.read_text().replace(str(folder), "."))


if __name__ == "__main__":
    main(*sys.argv[1:])
