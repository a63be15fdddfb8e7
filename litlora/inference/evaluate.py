"""Loss, perplexity, exact match and a classifier's figures, on a run's held-out rows or those of a data file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from litlora.chat_format.tokenizer import Tokenizer
from litlora.chat_format.tool_calls import is_match
from litlora.data.examples import Examples, TracedExamples
from litlora.data.inspect import in_file_order
from litlora.data.prepare import PreparedData, prepare
from litlora.data.readers import progress_bar
from litlora.data.stats import count_of, first_rows
from litlora.errors import DataError
from litlora.generation.engine import answer_limit, max_length
from litlora.generation.sampling import AnswerText, require_finite
from litlora.generation.scoring import predict
from litlora.inference.answers import GenerationRequest
from litlora.inference.classify import LabelSet, class_metrics
from litlora.inference.llm import LLM
from litlora.inference.prompts import Prompt
from litlora.inference.run_data import RunData, trained_prompts, with_earlier_prompts
from litlora.inference.source import ModelSource
from litlora.options.data import MAX_LABELS, DataOptions
from litlora.options.inference import EvaluateOptions, SamplingOptions

_REASONING_TOKENS = 4096
_NOT_COMPARED = "The run's own data can't be found, so it is not known whether it trained on these rows."


class Expected(NamedTuple):
    """One answer of the data, after all that precedes it there."""

    row: int
    prompt: Sequence[int]
    answer: Sequence[int]  # Without its stop token


@dataclass(frozen=True)
class EvaluationData:
    examples: Examples
    chosen: list[int]
    expected: list[Expected]
    rows: int
    tokenizer: Tokenizer
    notes: list[str]
    trained_on: list[int] | None = None  # The rows whose prompt the run trained on, if that is known
    label_set: LabelSet | None = None

    @classmethod
    def read(
        cls, source: ModelSource, data: DataOptions, rows: object | None, options: EvaluateOptions
    ) -> "EvaluationData":
        token = options.access_token

        def embedding_rows(ids: Sequence[int]) -> np.ndarray:
            return source.checkpoint.with_weights(token).embedding_rows(ids)

        def prepared(settings: DataOptions) -> PreparedData:
            """A run keeps its prompt format. A plain model gets the one that a run would choose."""
            return prepare(
                # A row with a label that the model lacks is measured, as a wrong answer.
                replace(settings, val_split_fraction=0, labels=None if data.labels is None else []),
                source.tokenizer,
                max_seq_length=max_length(source.checkpoint.config),
                seed=0,
                rows=rows,
                read_embedding=None if source.has_trained_format else embedding_rows,
                access_token=token,
                limit=options.limit,
                known_labels=data.labels or (),
                template_name=source.template_name,
            )

        scored = prepared(data)
        expected = []
        if options.exact_match:
            masked = scored if data.mask_prompt else prepared(replace(data, mask_prompt=True))
            expected = _expected_answers(masked, masked.traced_train, data)
        read = cls._of(source, scored, scored.traced_train, None, expected, scored.notes)
        if "train" in source.recipe:
            read = read._compared_with(trained_prompts(source, token), scored.traced_train)
        return read._with_labels(source, data.labels or scored.labels)

    @classmethod
    def held_out(cls, source: ModelSource, options: EvaluateOptions) -> "EvaluationData":
        run = RunData.of(source, options.access_token)
        data = run.held_out()
        assert data.traced_val is not None
        split, has_own_files, expected = data.traced_val, len(data.stats) > 1, []
        if options.exact_match and run.options.mask_prompt:
            expected = _expected_answers(data, split, run.options)
        elif options.exact_match:  # Masking can skip more rows, which would move the split. So none is made again.
            fraction = run.options.val_split_fraction if has_own_files else 0
            masked = run.read(replace(run.options, mask_prompt=True, val_split_fraction=fraction, weights=None))
            expected = _expected_answers(masked, masked.traced_val or masked.traced_train, run.options)
        which = "validation rows, from" if has_own_files else "held-out rows of"
        notes = [f"Measuring on the run's {which} {data.stats[-1].name}.", f"Prompts use {source.template_name}."]
        read = cls._of(source, data, split, options.limit, expected, notes)
        trained = with_earlier_prompts(source, data.traced_train.prompts)
        return read._compared_with(trained, split)._with_labels(source, data.labels)

    @classmethod
    def _of(
        cls,
        source: ModelSource,
        data: PreparedData,
        split: TracedExamples,
        limit: int | None,
        expected: list[Expected],
        notes: list[str],
    ) -> "EvaluationData":
        source.require_token(int(split.examples.tokens.max()))
        numbers = np.unique(split.row_numbers)[:limit]
        chosen = split.examples.of_rows(np.flatnonzero(split.row_numbers <= numbers[-1]))
        kept = set(numbers.tolist())
        expected = [each for each in expected if each.row in kept]
        return cls(split.examples, chosen, expected, len(numbers), data.tokenizer, notes)

    def _compared_with(self, trained: NDArray[np.int64] | None, split: TracedExamples) -> "EvaluationData":
        if trained is None:
            return replace(self, notes=[*self.notes, _NOT_COMPARED])
        measured = split.row_numbers <= np.unique(split.row_numbers)[self.rows - 1]
        seen = np.unique(split.row_numbers[measured & np.isin(split.prompts, trained)]).tolist()
        note = (
            f"{len(seen):,} of the {count_of(self.rows)} ({first_rows(seen)}) have a prompt from the training data, "
            "so the figures are better than they would be on new data."
        )
        return replace(self, trained_on=seen, notes=self.notes + [note] * bool(seen))

    def _with_labels(self, source: ModelSource, labels: list[str]) -> "EvaluationData":
        """A classifier may also be measured on other data, to see what it has forgotten."""
        if not (labels and self.expected) or self.tokenizer.is_plain_text:
            return self
        label_set = LabelSet.of(source, labels, self.tokenizer)
        classified = replace(self, label_set=label_set)
        wanted, stems = classified._labelled()
        unknown = [each.row for each, label in zip(self.expected, wanted, strict=True) if label not in labels]
        if 2 * len(unknown) > len(wanted) or len(set(wanted)) > 2 * MAX_LABELS:
            return replace(self, notes=[*self.notes, "Many answers are none of the labels, so no row is classified."])
        if long := [each.row for each, stem in zip(self.expected, stems, strict=True) if not label_set.fits(stem)]:
            raise DataError(
                f"In {first_rows(long)}, the prompt leaves no room for the longest label in the model's context. "
                "Shorten it, or measure only the loss with --exact_match false."
            )
        note = f"In {count_of(len(unknown))} ({first_rows(unknown)}) the answer is none of the labels, so it is missed."
        return replace(classified, notes=self.notes + [note] * bool(unknown))

    def _labelled(self) -> tuple[list[str], list[Sequence[int]]]:
        """Each expected label, and the tokens that every label follows there."""
        label_set = self.label_set
        assert label_set is not None
        by_tokens = {
            tuple(_before_stop(answer[lead:], self.tokenizer)): (label, lead)
            for label, answer, lead in zip(label_set.labels, label_set.answers, label_set.leads, strict=True)
        }
        wanted, stems = [], []
        for each in self.expected:
            text = self.tokenizer.decode(each.answer).rpartition("</think>")[2].strip()
            label, lead = by_tokens.get(tuple(each.answer), (text, 0))
            wanted.append(label)
            stems.append(each.prompt[: len(each.prompt) - lead])
        return wanted, stems

    @property
    def trained_tokens(self) -> int:
        return sum(int(self.examples.trained[self.examples.span(example)].sum()) for example in self.chosen)

    def measure(self, llm: LLM, options: EvaluateOptions) -> dict[str, Any]:
        scores = progress_bar(
            "the loss", iterable=predict(llm.model, self.examples, self.chosen), total=len(self.chosen)
        )
        sums = torch.stack([log_probs.sum() for _, log_probs in scores]).cpu().double()
        require_finite(sums)
        loss = -sums.sum().item() / self.trained_tokens
        answers = self._answers(llm, options)
        exact_match = sum(answer["match"] for answer in answers) / len(answers) if answers else None
        figures = {"loss": loss, "perplexity": math.exp(min(loss, 700)), "exact_match": exact_match}
        if self.label_set is None:
            return figures | {"answers": answers}
        wanted, stems = self._labelled()
        chosen = self.label_set.choose(llm.model, stems, options.batch_size)
        for answer, label, choice in zip(
            answers, wanted, progress_bar("labels", iterable=chosen, total=len(stems)), strict=True
        ):
            answer |= {"label": label, "prediction": choice["label"], "confidence": choice["confidence"]}
        predicted = [answer["prediction"] for answer in answers]
        return figures | class_metrics(wanted, predicted, self.label_set.labels) | {"answers": answers}

    def _answers(self, llm: LLM, options: EvaluateOptions) -> list[dict[str, Any]]:
        texts = self._generate(llm, options, range(len(self.expected)), 0)
        cut = [index for index, text in texts.items() if self._was_cut_by_reasoning(index, text)]
        if cut and not options.max_new_tokens:
            texts |= self._generate(llm, options, cut, _REASONING_TOKENS)
        answers = []
        for index, each in enumerate(self.expected):
            expected, answer = self.tokenizer.decode(each.answer), texts[index].text
            answers.append(
                {"row": each.row, "expected": expected, "answer": answer, "match": is_match(answer, expected)}
            )
        return answers

    def _generate(
        self, llm: LLM, options: EvaluateOptions, indices: Sequence[int], extra: int
    ) -> dict[int, AnswerText]:
        # Answers of about one length share a batch, so that few rows wait for another.
        order = sorted(indices, key=lambda index: len(self.expected[index].answer))
        requests = [
            GenerationRequest(Prompt(each.prompt), options.max_new_tokens or answer_limit(len(each.answer)) + extra)
            for each in map(self.expected.__getitem__, order)
        ]
        generated = llm.answers(requests, SamplingOptions(stop=options.stop), options.batch_size, self.tokenizer)
        return dict(zip(order, progress_bar("answers", iterable=generated, total=len(order)), strict=True))

    def _was_cut_by_reasoning(self, index: int, answer: AnswerText) -> bool:
        """Some templates open the reasoning themselves."""
        opened = self.tokenizer.decode(self.expected[index].prompt[-16:]).rstrip().endswith("<think>")
        return not answer.stopped and (opened or "<think>" in answer.text)


def _expected_answers(data: PreparedData, split: TracedExamples, options: DataOptions) -> list[Expected]:
    """Plain text without a response marker has none: all but the opening of each of its examples is trained."""
    has_plain_text = not options.response_marker and any(schema.text for schema in data.stats[-1].schemas)
    opening = 1 + len(data.tokenizer.encode(data.tokenizer.bos)) if has_plain_text else 0
    found = []
    for row, examples, position in in_file_order([split]):
        span = examples.span(position)
        tokens = examples.tokens[span]
        for start, end in np.flatnonzero(np.diff(examples.trained[span], prepend=False, append=False)).reshape(-1, 2):
            if start > opening:
                answer = _before_stop(tokens[start:end].tolist(), data.tokenizer)
                found.append(Expected(row, tokens[:start].tolist(), answer))
    return found


def _before_stop(answer: list[int], tokenizer: Tokenizer) -> list[int]:
    return list(takewhile(lambda token: token not in tokenizer.stop_ids, answer))
