"""Validation, and the sample answers that a run prints or puts in its report."""

import contextlib
import itertools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from litlora.chat_format.tokenizer import Tokenizer
from litlora.data.batches import GlobalBatch, count_steps, count_tokens
from litlora.data.examples import Examples
from litlora.errors import CheckpointError
from litlora.files import read_json, write_json
from litlora.generation.engine import Request, answer_limit
from litlora.options.inference import SamplingOptions
from litlora.options.run import FinetuneOptions
from litlora.parallel.fabric import Ranks
from litlora.parallel.launch import Report, StopRequest
from litlora.planner.inputs import PlanInputs
from litlora.report.console import Working
from litlora.report.page import Sample
from litlora.train.batch_source import BatchSource
from litlora.train.callbacks import Callbacks
from litlora.train.metrics import Metrics
from litlora.train.trainer import Trainer

Generate = Callable[[Sequence[Request]], list[list[int] | None]]

_VALIDATIONS = 10
# Validated tokens per trained one. A forward pass is under half of a step, so this keeps below a tenth of the run.
# It is counted in tokens and not in seconds, so that every machine validates on the same rows.
_TOKEN_FRACTION = 0.2
_MIN_TOKENS = 512  # Fewer would say little, and save no time.
_SMALL_SET_TOKENS = 8192  # The first validation reads all of a set this small, so it compares with the last.
_SMALL_SET_PROMPTS = 64  # The same, where answers are sampled
_MAX_BATCHES = 100
_MICRO_BATCHES_PER_PART = 8  # Between checks for a signal, and redraws of the progress bar

# A sample gets one token for every two steps, within these bounds. Shorter ones look alike before and after training.
_SHORTEST_SAMPLE, _LONGEST_SAMPLE = 24, 96
_SAMPLE_CANDIDATES = 200
_PROMPT_TOKENS = 1024  # Of all samples together, which bounds the KV cache
_EXPECTED_TOKENS = 256  # The most that is shown of the data's own answer


class Samples:
    """The model's answers to a few prompts. Every rank must make the same calls, since all of them generate."""

    def __init__(
        self, inputs: PlanInputs, tokenizer: Tokenizer, generate: Generate, path: Path, ranks: Ranks, report: Report
    ) -> None:
        self.tokenizer, self._generate, self._path = tokenizer, generate, path
        self._ranks, self._report = ranks, report
        options, steps = inputs.options.eval, count_steps(inputs.train, inputs.options.train)
        self._length = options.max_new_tokens or min(max(steps // 2, _SHORTEST_SAMPLE), _LONGEST_SAMPLE)
        self.source = "training" if inputs.val is None else "validation"
        chosen = _choose_prompts(inputs.train if inputs.val is None else inputs.val, options.samples)
        self._prompts = [prompt for prompt, _ in chosen]
        self.items = [Sample(tokenizer.decode(p), self._text(answer, _EXPECTED_TOKENS)) for p, answer in chosen]

    def answer_before(self) -> None:
        """The answers are kept in a file, because a resumed run no longer has the model that gave them."""
        self.items = [replace(sample, before=text) for sample, text in zip(self.items, self._answers(), strict=True)]
        if self._ranks.index == 0 and self.items:
            with contextlib.suppress(OSError):
                write_json(self._path, {"samples": [asdict(sample) for sample in self.items]})

    def load_before(self) -> None:
        """Read back what `answer_before` saved."""
        with contextlib.suppress(CheckpointError, LookupError, TypeError):
            earlier = {sample["prompt"]: sample["before"] for sample in read_json(self._path)["samples"]}
            self.items = [replace(sample, before=earlier.get(sample.prompt)) for sample in self.items]

    def answer_after(self) -> None:
        self.items = [replace(sample, after=text) for sample, text in zip(self.items, self._answers(), strict=True)]

    def print_answer(self, prompt: Sequence[int]) -> None:
        (answer,) = self._greedy([prompt], [self._length])
        # As literals, so that control characters in the data reach the terminal as text.
        self._report(f"Prompt: {self.tokenizer.decode(prompt)!r}\nAnswer: {self.tokenizer.decode(answer)!r}")

    def answer(self, prompts: Sequence[Sequence[int]], limits: Sequence[int]) -> list[str]:
        return list(map(self.decode, self._greedy(prompts, limits)))

    def _greedy(self, prompts: Sequence[Sequence[int]], limits: Iterable[int]) -> list[list[int]]:
        """Without their stop tokens. A model that has diverged answers nothing, and still gets its report."""
        stops = self.tokenizer.stop_ids
        requests = [
            Request(each, SamplingOptions(max_new_tokens=n), stops) for each, n in zip(prompts, limits, strict=False)
        ]
        return [[token for token in answer or () if token not in stops] for answer in self._generate(requests)]

    def decode(self, answer: Sequence[int]) -> str:
        """Up to its stop token, and without outer spaces."""
        kept = itertools.takewhile(lambda token: token not in self.tokenizer.stop_ids, answer)
        return self.tokenizer.decode(list(kept)).strip()

    def _answers(self) -> list[str | None]:
        if self._prompts:
            try:
                answers = self._greedy(self._prompts, itertools.repeat(self._length))
                return [self._text(tokens, self._length) for tokens in answers]
            except RuntimeError as error:
                if self._ranks.count > 1:  # The others would wait for this rank.
                    raise
                self._report(f"The report will lack samples: {str(error).splitlines()[0]}")
        return [None] * len(self._prompts)

    def _text(self, tokens: list[int], most: int) -> str:
        shown = [token for token in tokens[:most] if token not in self.tokenizer.stop_ids]
        return self.tokenizer.decode(shown) + "…" * (len(shown) == most)


def _choose_prompts(examples: Examples, count: int) -> list[tuple[list[int], list[int]]]:
    """The first different prompts that fit, each with the answer that follows it in the data."""
    chosen: dict[tuple[int, ...], list[int]] = {}
    for example in range(min(len(examples.example_bounds) - 1, max(_SAMPLE_CANDIDATES, count))):
        if len(chosen) == count:
            break
        prompt, answer = _first_turn(examples, example)
        if not examples.is_rejected(example) and len(prompt) + sum(map(len, chosen)) <= _PROMPT_TOKENS:
            chosen.setdefault(tuple(prompt), answer[:_EXPECTED_TOKENS])
    return [(list(prompt), answer) for prompt, answer in chosen.items()]


def _first_turn(examples: Examples, example: int) -> tuple[list[int], list[int]]:
    """Its first prompt, and the trained tokens that follow."""
    prompt, span = examples.prompt(example), examples.span(example)
    tokens, trained = examples.tokens[span][len(prompt) :], examples.trained[span][len(prompt) :]
    return prompt, tokens[: int(np.append(trained, False).argmin())].tolist()


class Validator:
    """When a validation is due, and how many rows it reads."""

    def __init__(
        self,
        trainer: Trainer,
        source: BatchSource | None,  # Of the validation data, if there is any
        samples: Samples,
        callbacks: Callbacks,
        metrics: Metrics,
        stop: StopRequest,
        report: Report,
    ) -> None:
        inputs, ranks, micro_batch_tokens = trainer.inputs, trainer.ranks, trainer.plan.micro_batch_tokens
        self._trainer, self._source, self._samples, self._ranks = trainer, source, samples, ranks
        self._metrics, self._stop, self._report = metrics, stop, report
        self._callbacks, self._micro_batch_tokens = callbacks, micro_batch_tokens
        self._examples, self._options, self._seed = inputs.val, inputs.options.eval, inputs.options.seed
        self._part_tokens = _MICRO_BATCHES_PER_PART * micro_batch_tokens * ranks.count
        self._interval = self._options.interval or math.ceil(metrics.steps / _VALIDATIONS)
        if self._examples is None:
            return
        # A file is often sorted by topic or length, so a part of it should not be its beginning.
        self._order = np.random.default_rng(self._seed).permutation(self._examples.row_count)
        self._sizes = np.diff(self._examples.example_bounds[self._examples.row_bounds])[self._order]
        if inputs.generations:
            self._sizes += inputs.generations * inputs.new_tokens
        periodic = (metrics.steps - 1) // self._interval
        trained = count_tokens(inputs.workload.train, inputs.workload.options.train)
        self._first_rows, self._rows = rows_to_read(self._sizes, trained, periodic, inputs.options)
        if inputs.generations and len(self._order) <= _SMALL_SET_PROMPTS:
            self._first_rows = len(self._order)
        if periodic and self._rows < len(self._order) and self._options.max_iters is None:
            report(
                f"Validations during training read {self._rows:,} of the {len(self._order):,} rows, to take under a "
                "tenth of the time.\nThe last one reads all. --eval.max_iters sets their size."
            )

    def is_due(self) -> bool:
        step = self._metrics.step
        if self._examples is None or self._metrics.is_validated:
            return False
        return step % self._interval == 0 if step else self._options.initial_validation

    def is_out_of_patience(self) -> bool:
        if not self._options.patience or not self._metrics.is_validated:
            return False
        losses = list(self._metrics.comparable_val_losses().values())
        return bool(losses) and len(losses) - 1 - losses.index(min(losses)) >= self._options.patience

    def run(self, final: bool = False) -> float | None:
        """Returns None without validation data, or if a signal cuts it short."""
        if self._examples is None:
            return None
        rows = len(self._order) if final else self._rows if self._metrics.step else self._first_rows
        with self._metrics.paused():
            began = time.perf_counter()
            if (figures := self.figures(rows)) is None:
                return None
            if (scores := self._scores(self._examples, rows) if self._callbacks.has_metrics else {}) is None:
                return None
            self._metrics.log_validation(figures, rows, len(self._order), time.perf_counter() - began, scores)
            if self._options.max_new_tokens:
                self._samples.print_answer(self._sample_prompt(self._examples))
            self._callbacks.notify("validation")
        return figures["loss"]

    def _scores(self, examples: Examples, rows: int) -> dict[str, float] | None:
        """The user's metrics, of a greedy answer to each example's first prompt."""
        chosen = itertools.filterfalse(examples.is_rejected, examples.of_rows(np.sort(self._order[:rows])))
        if not (pairs := [_first_turn(examples, example) for example in chosen]):
            return {}
        limits = [self._options.max_new_tokens or answer_limit(len(answer)) for _, answer in pairs]
        # Their KV cache then takes about the memory that the plan gives to a micro-batch's activations.
        at_once = max(1, self._micro_batch_tokens // (max(len(prompt) for prompt, _ in pairs) + max(limits)))
        answers: list[str] = []
        try:
            for start in range(0, len(pairs), at_once):
                if any(self._ranks.gather(self._stop.signal)):
                    return None
                self._report(Working("Answering", start, len(pairs), "row"))
                part = slice(start, start + at_once)
                answers += self._samples.answer([prompt for prompt, _ in pairs[part]], limits[part])
        finally:
            self._report(Working("Answering", len(pairs), len(pairs), "row"))
        prompts = [self._samples.tokenizer.decode(prompt) for prompt, _ in pairs]
        return self._callbacks.score(prompts, [self._samples.decode(answer) for _, answer in pairs], answers)

    def figures(self, rows: int) -> dict[str, float] | None:
        """The objective's loss and metrics on that many validation rows. None if a signal cuts it short."""
        examples, objective = self._examples, self._trainer.objective
        assert examples is not None and self._source is not None
        sums, count, of_samples = [], 0, defaultdict[str, list[float]](list)
        try:
            for part in self._parts(rows):
                if any(self._ranks.gather(self._stop.signal)):
                    return None
                self._report(Working("Validating", part.start, rows, "row"))
                batch = self._source.complete(GlobalBatch.of(examples, examples.of_rows(self._order[part])))
                sums.append(self._trainer.evaluate(examples, batch))
                count += objective.count(batch)
                for name, value in batch.figures.items():
                    of_samples[name] += [value] * len(batch.examples) * math.isfinite(value)
        finally:
            self._report(Working("Validating", rows, rows, "row"))
        figures = {name: statistics.fmean(values) for name, values in of_samples.items() if values}
        return figures | objective.means(np.sum(sums, 0).tolist(), count)

    def _parts(self, rows: int) -> Iterator[slice]:
        starts = np.flatnonzero(np.diff(np.cumsum(self._sizes[:rows]) // self._part_tokens, prepend=-1)).tolist()
        if (
            not self._trainer.objective.is_supervised
        ):  # Its loss may depend on the batch, so the plan must not set that.
            starts = list(range(0, rows, self._trainer.inputs.options.train.global_batch_size))
        return map(slice, starts, [*starts[1:], rows])

    def _sample_prompt(self, examples: Examples) -> Sequence[int]:
        choice = self._options.evaluate_example
        drawn = int(np.random.default_rng([self._seed, self._metrics.step]).integers(len(examples.lengths)))
        return examples.prompt(choice if isinstance(choice, int) else 0 if choice == "first" else drawn)


def rows_to_read(sizes: np.ndarray, trained_tokens: float, periodic: int, options: FinetuneOptions) -> tuple[int, int]:
    """How many rows the first validation reads, and how many each of the `periodic` ones during training.

    `sizes` has each validation row's tokens.
    """
    batch, settings, all_tokens = options.train.global_batch_size, options.eval, int(sizes.sum())
    if settings.max_iters is not None:
        return len(sizes), min(len(sizes), settings.max_iters * batch)
    budget = _TOKEN_FRACTION * trained_tokens
    # The last validation reads every row, whatever it costs.
    remaining = max(budget - all_tokens * settings.final_validation, budget / 4)
    first_reads_all = all_tokens <= max(remaining / 2, _SMALL_SET_TOKENS) or not settings.initial_validation
    if first_reads_all:
        each = (remaining - all_tokens * settings.initial_validation) / max(1, periodic)
    else:
        each = remaining / (periodic + 1)
    fitting = int(np.searchsorted(np.cumsum(sizes), max(each, _MIN_TOKENS), side="right"))
    rows = max(1, min(fitting, _MAX_BATCHES * batch))
    return len(sizes) if first_reads_all else rows, rows
