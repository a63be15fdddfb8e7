"""Checkpoints: when they are saved, writing them on a thread while the ranks train on, and restoring one."""

import functools
import math
import os
import shutil
import time
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from torch import Tensor

from litlora.adapters.peft import write_adapter
from litlora.chat_format.served_template import TEMPLATE_FILE, served_template
from litlora.chat_format.tokenizer import Tokenizer
from litlora.checkpoint.folder import WeightedCheckpoint
from litlora.checkpoint.hub import Source
from litlora.checkpoint.side_files import save_tokenizer, write_tokenizer
from litlora.checkpoint.write import write_whole_model
from litlora.errors import CheckpointError, OptionError, TrainingError
from litlora.model.gpt import GPT
from litlora.options.parser import write_recipe
from litlora.options.run import FinetuneOptions
from litlora.parallel.fabric import Ranks
from litlora.parallel.launch import Report
from litlora.parallel.watchdog import heartbeat
from litlora.runs import atomic
from litlora.runs.atomic import partial_of
from litlora.runs.folder import FINAL, RECIPE_FILE, STATE_FOLDER, step_folder
from litlora.runs.foreign import publish_result
from litlora.runs.identity import Identity
from litlora.runs.state import MetricsRow, State, prune, stored_tensors, write_tensors
from litlora.train.divergence import Diverged
from litlora.train.metrics import Metrics
from litlora.train.optimizer import AdapterOptimizer

_FILE_BYTES = 2**30  # The host holds at most two files' tensors. Adapters usually fit in one file.
_SAVE_SECONDS = 600
_MAX_STALL_FRACTION = 0.005  # Of training time, for each kind of automatic save: timed, and at a best loss
_MIN_STALL_SECONDS = 0.25  # Assumed of any save, so that a run of under 50 s makes no automatic ones
_DEFAULT_KEEP = 3
# Per trained value: float32 in the state and in the model's files, and in a checkpoint AdamW's two moments.
_FINAL_BYTES, _CHECKPOINT_BYTES = 8, 16


class StoredValues(Mapping[str, Tensor]):
    """The unsharded tensors that a checkpoint's state holds, each read when it is asked for."""

    def __init__(self, folder: Path) -> None:
        self._tensors = stored_tensors(folder)

    def __getitem__(self, name: str) -> Tensor:
        heartbeat()
        return self._tensors[name].read()

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


class Writer:
    """Writes one folder at a time on a thread. A failed write leaves nothing, and the next call raises its error."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def write(self, folder: Path, tensors: Iterable[tuple[str, Tensor]], complete: Callable[[], None]) -> None:
        """Put the tensors into the state of `partial_of(folder)`, and then call `complete`, which publishes it."""
        self.wait()
        part: dict[str, Tensor] = {}
        size = 0
        for name, tensor in tensors:
            if part and size + tensor.nbytes > _FILE_BYTES:
                self._submit(folder, part, lambda: None)
                part, size = {}, 0
            part[name], size = tensor, size + tensor.nbytes
        self._submit(folder, part, complete)

    @property
    def is_idle(self) -> bool:
        return self._pending is None or self._pending.done()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def close(self) -> None:
        self._thread.shutdown()

    def _submit(self, folder: Path, part: dict[str, Tensor], then: Callable[[], None]) -> None:
        self.wait()
        self._pending = self._thread.submit(_write_part, folder, part, then)
        heartbeat()


def _write_part(folder: Path, part: dict[str, Tensor], then: Callable[[], None]) -> None:
    try:
        if broken := next((name for name, tensor in part.items() if not tensor.isfinite().all()), None):
            raise Diverged(
                f"{folder} was not saved, because {broken} is not finite. Any earlier checkpoints are kept. "
                "The learning rate or the weight decay is likely too high: start again with a lower one."
            )
        write_tensors(partial_of(folder), part)
        part.clear()
        then()
    except BaseException as error:
        shutil.rmtree(partial_of(folder), ignore_errors=True)
        if isinstance(error, OSError | SafetensorError):
            raise cannot_write(folder, error) from None
        raise


def cannot_write(path: Path, error: Exception) -> TrainingError:
    cause = getattr(error, "strerror", None) or error
    return TrainingError(f"Could not save {path}: {cause}. Check the disk's free space. What was saved before is kept.")


def restore(state: State, optimizer: AdapterOptimizer, ranks: Ranks) -> list[MetricsRow]:
    """Every rank calls this, though only rank 0 need see the files. Returns the run's history up to that checkpoint."""
    tensors, history = (stored_tensors(state.folder), state.history()) if ranks.index == 0 else ({}, [])
    tensors, history = ranks.gather((tensors, history))[0]
    trained = set(_trained_shapes(optimizer, ranks).items())
    if mismatched := trained ^ {(name, tensor.shape) for name, tensor in tensors.items() if f"{name}:step" in tensors}:
        raise CheckpointError(
            f"{state.folder} holds other parameters than this run trains, such as {min(mismatched)[0]}. "
            "Resume it with the command that began it."
        )

    def read(name: str) -> Tensor:
        heartbeat()
        stored = tensors[name]
        value = stored.read().to(ranks.device) if ranks.index == 0 else torch.empty(stored.shape, device=ranks.device)
        if ranks.count > 1:
            dist.broadcast(value, 0)
        return value

    if optimizer.stage is None:
        optimizer.load_state(read)
    else:
        optimizer.stage.scatter_state(lambda name: tensors[name].read(), optimizer.load_state)
    return history


def _trained_shapes(optimizer: AdapterOptimizer, ranks: Ranks) -> dict[str, tuple[int, ...]]:
    """Of the whole model, also where each rank trains only its stage."""
    own = {name: tuple(parameter.shape) for name, parameter in optimizer.trained.items()}
    return own if optimizer.stage is None else dict(ChainMap(*ranks.gather(own)))


def write_model_files(
    model: GPT,
    checkpoint: WeightedCheckpoint,
    tokenizer: Tokenizer,
    options: FinetuneOptions,
    folder: Path,
    values: Mapping[str, Tensor],
) -> None:
    """Write the adapter or the model, with its tokenizer and recipe.

    This runs on the writer's thread while `model` trains on, so the weights come from `values`.
    """
    if model.lora.every_weight:
        write_whole_model(folder, model, checkpoint, values)
        write_tokenizer(folder, Source(checkpoint.source.folder), tokenizer, None)  # Saving never asks the hub.
    else:
        write_adapter(folder, model, checkpoint, values)
        save_tokenizer(folder, tokenizer, checkpoint.source.folder)
    if marker := options.data.response_marker:
        (folder / TEMPLATE_FILE).write_text(served_template(tokenizer, marker), encoding="utf-8")
    write_recipe(options, folder / RECIPE_FILE)


class Checkpointer:
    """Every rank calls each method. Training stalls only while rank 0 copies the state to its host."""

    def __init__(
        self,
        out_dir: Path,
        options: FinetuneOptions,
        identity: Identity,
        optimizer: AdapterOptimizer,
        write_model: Callable[[Path, Mapping[str, Tensor]], None],
        ranks: Ranks,
        metrics: Metrics,
        report: Report,
    ) -> None:
        self._out_dir, self._options, self._identity, self._optimizer = out_dir, options, identity, optimizer
        self._write_model, self._ranks, self._metrics, self._report = write_model, ranks, metrics, report
        self._writer, self._saved_step, self._stall = Writer(), metrics.step, 0.0
        self._saved_at = self._best_saved_at = metrics.resumed_seconds
        self._unreported: Path | None = None
        values = sum(map(math.prod, _trained_shapes(optimizer, ranks).values()))
        if ranks.index == 0:
            self._check_disk_space(values)

    def save_if_due(self, seconds: float) -> None:
        """`seconds` is the same reading of the run's clock on every rank."""
        if self._writer.is_idle:
            self._wait_and_report()
        options, min_gap = self._options, max(self._stall, _MIN_STALL_SECONDS) / _MAX_STALL_FRACTION
        if interval := options.train.save_interval:
            due = self._metrics.step % interval == 0
        else:
            due = seconds - self._saved_at >= max(_SAVE_SECONDS, min_gap)
        if self._metrics.is_at_best and (options.eval.patience or seconds - self._best_saved_at >= min_gap):
            due, self._best_saved_at = True, seconds
        if due:
            self.save()

    def save(self) -> None:
        """Returns before the files are written."""
        metrics = self._metrics
        if metrics.step == self._saved_step:
            return
        with metrics.paused():
            began, interval = time.perf_counter(), self._options.train.save_interval
            folder = step_folder(self._out_dir, metrics.step)
            asked_for = interval is not None and metrics.step % interval == 0
            state = State(atomic.partial_of(folder), metrics.step, self._identity, asked_for)
            # While the run may be diverging, prune nothing: the older checkpoints may be the only good ones.
            val_losses = None if metrics.divergence.may_be_diverging else metrics.comparable_val_losses()
            self._write(folder, functools.partial(self._complete, folder, state, list(metrics.history), val_losses))
            self._unreported, self._saved_step = folder, metrics.step
            stall = time.perf_counter() - began
        self._stall, self._saved_at = self._ranks.gather((stall, metrics.seconds))[0]
        metrics.save_seconds += self._stall

    def save_final(self) -> None:
        folder = self._out_dir / FINAL
        self._write(folder, functools.partial(self._complete_final, folder), only_parameters=True)
        self.wait()

    def wait(self) -> None:
        """Block until every pending write is on the disk."""
        self._wait_and_report()
        self._ranks.barrier()

    def close(self) -> None:
        self._writer.close()

    def _write(self, folder: Path, complete: Callable[[], None], only_parameters: bool = False) -> None:
        self._wait_and_report()
        tensors = self._optimizer.full_state(only_parameters)
        if self._optimizer.stage is not None:
            tensors = self._optimizer.stage.gather_state(tensors)
        if self._ranks.index == 0:
            self._writer.write(folder, tensors, complete)
        else:
            for _ in tensors:  # Each is all-gathered from all ranks, or sent by its stage.
                pass

    def _complete(
        self, folder: Path, state: State, history: list[MetricsRow], val_losses: dict[int, float] | None
    ) -> None:
        state.write(history)
        self._write_model(state.folder, StoredValues(state.folder))
        names = set(os.listdir(state.folder))
        publish_result(folder)
        if val_losses is not None:
            keep = self._options.train.keep_checkpoints
            prune(state, names, keep or _DEFAULT_KEEP, val_losses, spare_adapters=keep is None)

    def _complete_final(self, folder: Path) -> None:
        partial = atomic.partial_of(folder)
        self._write_model(partial, StoredValues(partial))
        shutil.rmtree(partial / STATE_FOLDER)
        publish_result(folder)

    def _wait_and_report(self) -> None:
        self._writer.wait()
        if self._unreported is not None:
            self._report(f"Saved {self._unreported}")
            self._unreported = None

    def _check_disk_space(self, values: int) -> None:
        free = shutil.disk_usage(self._out_dir).free
        room = f"The disk of {self._out_dir} has {free / 1e9:.2f} GB free"
        if free < _FINAL_BYTES * values:
            raise OptionError(
                f"{room}, but saving the result takes {_FINAL_BYTES * values / 1e9:.2f} GB. "
                "Free some, or choose another out_dir."
            )
        held = (self._options.train.keep_checkpoints or _DEFAULT_KEEP) + 2  # With the best, and the one being written
        if free < held * _CHECKPOINT_BYTES * values:
            self._report(
                f"{room}, and a long run holds up to {held} checkpoints of {_CHECKPOINT_BYTES * values / 1e9:.2f} GB. "
                "It stops if the disk fills: free some, or lower --train.keep_checkpoints."
            )
