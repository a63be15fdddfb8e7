"""Sampling a group of answers for each prompt of a global batch, and turning their rewards into advantages."""

import contextlib
import json
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from litlora.chat_format.replies import ReplyParser
from litlora.chat_format.tokenizer import Tokenizer
from litlora.data.batches import GlobalBatch, count_steps
from litlora.data.examples import answered, examples_of
from litlora.generation.engine import Request
from litlora.generation.sampling import not_finite
from litlora.options.inference import SamplingOptions
from litlora.parallel.launch import Report
from litlora.runs.folder import COMPLETIONS_FILE
from litlora.train.divergence import Diverged
from litlora.train.job import Job, Split
from litlora.train.rewards import Rewarded, ToReward
from litlora.train.trainer import Trainer

_EPSILON = 1e-4  # Beside the deviation of a group's rewards, as in TRL
_STEPS_WITHOUT_SIGNAL = 5  # In a row, before the run says so
_PRINTED_SAMPLES, _PRINTED_CHARACTERS = 10, 200  # In a run, and of each text


def advantages(rewards: NDArray) -> NDArray:  # (prompts, samples), NaN where no reward applies
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of groups with under two rewards
        mean, deviation = np.nanmean(rewards, 1, keepdims=True), np.nanstd(rewards, 1, ddof=1, keepdims=True)
        differ = np.nanmax(rewards, 1, keepdims=True) > np.nanmin(rewards, 1, keepdims=True)  # A mean is rounded.
    return np.nan_to_num((rewards - mean) / (deviation + _EPSILON)) * differ


class Rollouts:
    """Of one split. Every rank makes the same calls, and gets the same samples."""

    def __init__(
        self, job: Job, split: Split, trainer: Trainer, reward: Callable[[ToReward], Rewarded], report: Report
    ) -> None:
        self._job, self._split, self._trainer, self._reward, self._report = job, split, trainer, reward, report
        self._prompts, self._steps = getattr(job, split), count_steps(job.train, job.options.train)
        self._steps_without_signal = 0
        self._log = (
            CompletionLog(job.out_dir / COMPLETIONS_FILE) if split == "train" and not trainer.ranks.index else None
        )

    def __call__(self, batch: GlobalBatch) -> GlobalBatch:
        size, tokenizer = self._trainer.inputs.generations, self._job.tokenizer
        requests = self._requests(batch)
        answers = [answer for answer in self._trainer.generate(requests, self._report) if answer is not None]
        if len(answers) < len(requests):
            if self._trainer.plan.precision.startswith("16-") or batch.step == 1:
                raise Diverged(str(not_finite()))
            raise Diverged("The model's predictions are not finite. Start again with a lower --optimizer.lr.")
        rows = np.repeat(self._job.row_numbers(self._split, batch.examples), size).tolist()
        ended = [answer[-1] in tokenizer.stop_ids for answer in answers]
        written = [answer[: len(answer) - stop] for answer, stop in zip(answers, ended, strict=True)]
        texts = tokenizer.backend.decode_batch(written, skip_special_tokens=True)
        replies = [_reply(request.prompt, tokens, tokenizer) for request, tokens in zip(requests, written, strict=True)]
        step = max(batch.step - 1, 0)
        rewarded = self._reward(
            ToReward(self._split, rows, texts, answers, replies, size, step, self._steps, batch.epoch)
        )
        gains = advantages(rewarded.totals.reshape(-1, size))
        lengths = list(map(len, answers))
        figures = {"length": np.mean(lengths), "truncated": 1 - np.mean(ended), "no_signal": 1 - gains.any(1).mean()}
        figures = {
            name: float(value)
            for name, value in ({"reward": math.nan, "length": 0} | rewarded.figures | figures).items()
        }
        if self._split == "train":
            self._show(batch, rows[0], texts[:size], rewarded, gains)
        kept = np.flatnonzero((gains != 0) | (not self._trainer.objective.learns_only_from_advantages))
        groups = np.split(kept, np.flatnonzero(np.diff(kept // size)) + 1) if len(kept) else []
        return replace(
            batch,
            samples=examples_of([answered(requests[i].prompt, answers[i]) for i in group] for group in groups),
            sample_count=len(answers),
            columns={"advantage": dict(enumerate(gains.flatten()[kept].tolist()))},
            figures=figures,
            tokens=sum(len(request.prompt) for request in requests) + sum(lengths),
            trained_tokens=sum(lengths),
        )

    def _requests(self, batch: GlobalBatch) -> list[Request]:
        """Validation has step 0, so each of its rows draws the same random numbers every time."""
        inputs, requests = self._trainer.inputs, []
        seed = int(np.random.default_rng([inputs.options.seed, batch.step]).integers(2**63))
        for example in batch.examples:
            prompt = self._prompts.tokens[self._prompts.span(example)][:-1].tolist()
            limit = min(inputs.new_tokens, inputs.max_length - len(prompt))
            options = SamplingOptions(max_new_tokens=limit, temperature=1.0, seed=seed)
            numbers = range(example * inputs.generations, (example + 1) * inputs.generations)
            requests += [Request(prompt, options, self._job.tokenizer.stop_ids, number) for number in numbers]
        return requests

    def _show(self, batch: GlobalBatch, row: int, texts: list[str], rewarded: Rewarded, gains: NDArray) -> None:
        """The step's first group is logged, and now and then its best answer is printed."""
        rewards = [None if math.isnan(reward) else reward for reward in rewarded.totals[: len(texts)].tolist()]
        tokens = self._prompts.tokens[self._prompts.span(batch.examples[0])][:-1]
        prompt = self._job.tokenizer.decode(tokens)
        if self._log is not None:
            more = {name: values[: len(texts)] for name, values in rewarded.extras.items()}
            self._log.add(batch.step, more | {"row": row, "prompt": prompt, "completions": texts, "rewards": rewards})
        self._steps_without_signal = 0 if gains.any() else self._steps_without_signal + 1
        if batch.step % math.ceil(self._steps / _PRINTED_SAMPLES) == 0:
            best = int(gains[0].argmax())
            # As literals, so that control characters reach the terminal as text.
            self._report(
                f"Prompt: {prompt[-_PRINTED_CHARACTERS:]!r}\n"
                f"Best sample, with reward {rewards[best]}: {texts[best][:_PRINTED_CHARACTERS]!r}"
            )
            if self._steps_without_signal >= min(batch.step, _STEPS_WITHOUT_SIGNAL):
                self._report(
                    f"Since step {batch.step + 1 - self._steps_without_signal}, no prompt's answers have differed in "
                    "reward, so there is nothing to learn from.\nUnless all are right, check the reward, "
                    "--objective.max_new_tokens and the learning rate."
                )


def _reply(prompt: Sequence[int], answer: Sequence[int], tokenizer: Tokenizer) -> str:
    """What is left without the reasoning, in whichever way the model marks that. Nothing, if that was cut off."""
    parser = ReplyParser(tokenizer.template.source if tokenizer.template else "", tokenizer.decode(prompt[-16:]), None)
    return "".join(text for kind, text in parser.add(tokenizer.decode(answer), final=True) if kind == "content")


class CompletionLog:
    """One JSON line for each step. It is only for reading, so a run goes on without it."""

    def __init__(self, path: Path) -> None:
        self._path, self._has_begun = path, False

    def add(self, step: int, group: dict[str, Any]) -> None:
        with contextlib.suppress(OSError), self._path.open("a+b") as file:
            if not self._has_begun:  # A resumed run repeats the steps after its checkpoint.
                file.seek(0)
                file.truncate(sum(len(line) for _, line in zip(range(step - 1), file, strict=False)))
            self._has_begun = True
            file.write(json.dumps({"step": step} | group).encode() + b"\n")
