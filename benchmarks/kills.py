"""Kill a tiny run with SIGKILL a hundred times, and hold its result to that of a run which went through.

python -m benchmarks.kills [--kills 100]
"""

import argparse
import random
import tempfile
from pathlib import Path

import torch

from tests import tiny
from tests.kills import MOMENTS, kill_once, outcome_of
from tests.processes import complete

ONE = (1, {})
SHARDED = (2, {"wrap_policy": "block"})
# Ranks as a launcher starts them, and with `devices` as we do. Then the kill may also hit the calling process.
MIXED = [ONE, SHARDED, (2, {"wrap_policy": "none"}), (2, {"wrap_policy": "frozen_linear"}), (1, {"devices": 2})]
# Name, layouts, share of the kills, and the difference allowed.
SERIES = [("1 rank", [ONE], 0.55, 0.0), ("2 sharded ranks", [SHARDED], 0.15, 0.0), ("changing", MIXED, 0.3, 1e-4)]
_STEPS_PER_KILL = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        inputs = {
            "checkpoint_dir": tiny.write_checkpoint(folder / "model"),
            "data.path": tiny.write_rows(folder / "train.jsonl", 100),
        }
        print("| Layout | Kills | With half a checkpoint on disk | Updates | Largest difference in the adapter |")
        print("|---|---|---|---|---|")
        for name, layouts, share, tolerance in SERIES:
            kills = round(share * arguments.kills)
            steps = 10 + _STEPS_PER_KILL * kills
            options = inputs | {"accelerator": "cpu", "precision": "32-true", "lora_dropout": 0.1, "lora_r": 4}
            options |= {"train.max_steps": steps, "train.global_batch_size": 4, "train.keep_checkpoints": 2}
            ranks, settings = layouts[0]
            complete(options | settings, whole := folder / f"{name} whole", ranks)
            torn = 0
            for _ in range(kills):
                its_ranks, its_settings = rng.choice(layouts)
                torn += kill_once(options | its_settings, folder / name, its_ranks, rng.choice(MOMENTS), rng)
            complete(options | settings | {"resume": True}, folder / name, ranks)

            outcome, expected = outcome_of(folder / name), outcome_of(whole)
            difference = max((outcome[0][key] - tensor).abs().max().item() for key, tensor in expected[0].items())
            print(f"| {name} | {kills} | {torn} | {steps} | {difference:.1g} |", flush=True)
            torch.testing.assert_close(outcome, expected, atol=tolerance, rtol=0)


if __name__ == "__main__":
    main()
