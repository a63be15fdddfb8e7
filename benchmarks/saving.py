"""Measure how long a checkpoint stalls training, and what its writing then takes from the training thread.

python -m benchmarks.saving [MODEL] [--lora_r 16 136]
"""

import argparse
import statistics
import tempfile
import time

from litlora.commands.finetune_lora import prepared_job
from litlora.options.parsing import parse_options
from litlora.parallel.ranks import Ranks
from litlora.resume.state import step_folder
from litlora.train.progress import Progress
from litlora.train.run import start
from litlora.train.saving import Saver

_SAVES = 3
_HICCUP_SECONDS = 0.002


def _ignore(event: object) -> None:
    pass


def measure(model: str, lora_r: int) -> str:
    with tempfile.TemporaryDirectory() as out_dir:
        options, _ = parse_options(model, None, {"lora_r": lora_r, "out_dir": out_dir, "compile": False})
        with prepared_job(options, None, _ignore) as job:
            trainer = start(job, Ranks(job.devices), _ignore)
            progress = Progress(trainer, [], _ignore)
            saver, timings = Saver(trainer, progress, _ignore), []
            for progress.step in range(1, _SAVES + 1):
                began, folder, held_up = time.perf_counter(), step_folder(job.out_dir, progress.step), 0.0
                saver.checkpoint()
                resumed = last = time.perf_counter()
                while not folder.exists():  # Like training, this needs Python's lock again and again.
                    gap, last = time.perf_counter() - last, time.perf_counter()
                    held_up += gap if gap > _HICCUP_SECONDS else 0
                timings.append((resumed - began, held_up, last - resumed))
                saver.wait()
            size = sum(path.stat().st_size for path in folder.rglob("*"))
            trained = sum(parameter.numel() for parameter in trainer.model.parameters() if parameter.requires_grad)
    stall, held_up, writing = map(statistics.median, zip(*timings, strict=True))
    seconds = f"{stall:.2f} s | {held_up:.2f} s | {writing:.2f} s"
    return f"| {trained:,} | {size / 1e6:.0f} MB | {seconds} | {(stall + held_up) / 600:.3%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lora_r", type=int, nargs="+", default=[16, 136])  # The second is an 8B model's at 16.
    arguments = parser.parse_args()
    print("| Trained values | Checkpoint | Stall | Held up while writing | Writing | Of 10 minutes |")
    print("|---|---|---|---|---|---|")
    for lora_r in arguments.lora_r:
        print(measure(arguments.model, lora_r), flush=True)


if __name__ == "__main__":
    main()
