"""What a run leaves in `out_dir`."""

import itertools
from pathlib import Path

from safetensors import SafetensorError

from litlora.checkpoint.adapter import write_adapter
from litlora.errors import OptionError, TrainingError
from litlora.options.parsing import write_recipe
from litlora.parallel.shards import gather_adapters
from litlora.train.trainer import Trainer


def claim_out_dir(wanted: Path) -> Path:
    """`wanted`, or its first numbered sibling that holds no run. Making `logs` takes it, even against a race."""
    for number in itertools.count(1):
        folder = wanted if number == 1 else wanted.with_name(f"{wanted.name}-{number}")
        if any((folder / name).exists() for name in ("final", "summary.json")) or any(folder.glob("step-*")):
            continue
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if _created(folder / "logs"):
                break
        except OSError as error:
            raise OptionError(f"Can't write to the out_dir {folder}: {error.strerror}. Choose another.") from None
    return folder


def _created(folder: Path) -> bool:
    try:
        folder.mkdir()
    except FileExistsError:
        return False
    return True


def save_adapter(trainer: Trainer, name: str) -> Path:
    """Every rank must call this. The folder gets its name only when it is complete."""
    job, values = trainer.job, gather_adapters(trainer.model)
    folder = job.out_dir / name
    if trainer.ranks.index == 0:
        partial = job.out_dir / f".{name}.partial"
        try:
            partial.mkdir()
            write_adapter(partial, trainer.model, job.checkpoint, values)
            job.tokenizer.save(partial)
            write_recipe(job.options, partial / "hyperparameters.yaml")
            partial.rename(folder)
        except (OSError, SafetensorError) as error:
            raise TrainingError(f"Could not save {folder}: {error}. Check the disk's free space.") from None
    return folder
