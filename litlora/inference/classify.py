"""Choosing among a set of labels by the probability of each as the whole answer, and measuring such choices."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from litlora.chat_format.template import TemplateRefusal
from litlora.chat_format.tokenizer import Tokenizer
from litlora.data.batches import memory_cost
from litlora.data.conversations import Conversation
from litlora.data.labels import sorted_labels
from litlora.data.render import Renderer
from litlora.data.stats import DataStats
from litlora.data.tokenize import tokenize
from litlora.errors import OptionError
from litlora.generation.engine import FORWARD_TOKENS, max_length
from litlora.generation.sampling import require_finite
from litlora.generation.scoring import endings, predict
from litlora.inference.prompts import Messages, TooLong, encode
from litlora.inference.source import ModelSource
from litlora.model.adapted import Model
from litlora.options.data import check_labels

Tokens = Sequence[int]
_PROBE = {"role": "user", "content": "?"}
_PROMPTS_AT_ONCE = 32
_MAX_KEYS = 2**17  # In a forward pass, whose attention copies a prompt's keys for each label, a layer at a time


@dataclass(frozen=True)
class LabelSet:
    """Each label's tokens as a run trains them, through the stop token. So no label is a prefix of another."""

    labels: list[str]
    answers: list[list[int]]
    leads: list[int]  # How many of each answer's tokens training counts as the prompt's
    dropped: int  # The last tokens of an encoded prompt that join with some label, such as a space. `answers` have them
    context: int

    @classmethod
    def of(cls, source: ModelSource, labels: Sequence[str] | None, tokenizer: Tokenizer | None = None) -> "LabelSet":
        """Without `labels`, those that were saved with the model."""
        tokenizer, context = tokenizer or source.tokenizer, max_length(source.checkpoint.config)
        if labels is not None and (isinstance(labels, str) or not all(isinstance(each, str) for each in labels)):
            raise OptionError("labels takes a list of texts, as in ['0', '1'].")
        if not (labels := list(source.reading.labels or () if labels is None else labels)):
            raise OptionError("No set of labels was saved with this model. Name them, as in --labels '[yes, no]'.")
        check_labels("labels", labels)
        if tokenizer.is_plain_text or tokenizer.template is None:
            raise OptionError("This model has no chat format in which to answer with a label. Train it on labels.")
        renderer, stats = Renderer(tokenizer.template, tokenizer, context, mask_prompt=True), DataStats("labels")
        turns = (Conversation([_PROBE, {"role": "assistant", "content": label}], None, [1]) for label in labels)
        try:
            examples = tokenize(enumerate(map(renderer.render, turns)), tokenizer, context, stats).examples
        except TemplateRefusal as refusal:
            raise OptionError(f"The chat template {refusal}, so it can't answer with a label.") from None
        if stats.skipped or stats.remarks:
            raise OptionError(f"A label does not fit the model's context of {context:,} tokens. Shorten it.")
        source.require_token(int(examples.tokens.max()))
        spans = [examples.span(index) for index in range(len(labels))]
        trained = [np.flatnonzero(examples.trained[span]).tolist() for span in spans]
        whole = [examples.tokens[span][: at[-1] + 1].tolist() for span, at in zip(spans, trained, strict=True)]
        asked = tokenizer.encode_prompt([_PROBE])
        common = takewhile(lambda tokens: len(set(tokens)) == 1, zip(asked, *whole, strict=False))
        shared = min(len(list(common)), *(at[0] for at in trained))
        leads = [at[0] - shared for at in trained]
        return cls(labels, [tokens[shared:] for tokens in whole], leads, len(asked) - shared, context)

    def stem(self, prompt: Tokens) -> Tokens:
        """What every answer follows, of a prompt as it is encoded for generating."""
        stem = prompt[: len(prompt) - self.dropped]
        if not self.fits(stem):
            raise TooLong(
                f"The prompt has {len(prompt):,} tokens, which leaves no room for the longest label in the model's "
                f"context of {self.context:,}. Shorten it."
            )
        return stem

    def fits(self, stem: Tokens) -> bool:
        return len(stem) + max(map(len, self.answers)) <= self.context

    def choose(self, model: Model, stems: Sequence[Tokens], batch_size: int | None = None) -> Iterator[dict[str, Any]]:
        """For each stem, the likeliest label and every label's share of the probability that they have together."""
        size = batch_size or _PROMPTS_AT_ONCE
        for start in range(0, len(stems), size):
            log_probs = self._log_probs(model, stems[start : start + size])
            require_finite(log_probs)
            for shares in log_probs.softmax(1).tolist():
                best = shares.index(max(shares))
                probabilities = dict(zip(self.labels, shares, strict=True))
                yield {"label": self.labels[best], "confidence": shares[best], "probabilities": probabilities}

    def _log_probs(self, model: Model, stems: Sequence[Tokens]) -> Tensor:  # (stems, labels)
        """A stem's labels share it as their prefix, so it is computed once if they are in one forward pass."""
        own, sums = sum(map(len, self.answers)), {}
        for group in _groups([len(stem) + own for stem in stems]):
            pairs = [(row, column) for row in group for column in range(len(self.answers))]
            sequences = [[*stems[row], *self.answers[column]] for row, column in pairs]
            examples = endings(sequences, [len(self.answers[column]) for _, column in pairs])
            computed = sum(len(stems[row]) + own for row in group)
            room = memory_cost(computed, min(len(examples.tokens), _MAX_KEYS)) + len(pairs)  # Each cost is rounded up.
            for index, log_probs in predict(model, examples, range(len(pairs)), max_tokens=room):
                sums[pairs[index]] = log_probs.sum()
        return torch.stack([sums[pair] for pair in sorted(sums)]).cpu().double().view(len(stems), -1)


def _groups(sizes: Sequence[int]) -> Iterator[range]:
    """Consecutive prompts that fill a forward pass. A longer one goes alone."""
    first = used = 0
    for index, size in enumerate(sizes):
        if used and used + size > FORWARD_TOKENS:
            yield range(first, index)
            first, used = index, 0
        used += size
    yield range(first, len(sizes))


def classify(
    model: Model, source: ModelSource, prompts: Sequence[str | Messages], labels: Sequence[str] | None
) -> list[dict[str, Any]]:
    if isinstance(prompts, str):
        raise OptionError("classify takes a list of prompts. Put a single one in a list.")
    label_set = LabelSet.of(source, labels)
    return list(label_set.choose(model, [label_set.stem(encode(source, prompt).tokens) for prompt in prompts]))


def class_metrics(expected: Sequence[str], predicted: Sequence[str], labels: Sequence[str]) -> dict[str, Any]:
    """As scikit-learn defines them: 0 / 0 is 0, and the macro F1 is over the classes that are expected or predicted."""
    labels = [*labels, *sorted_labels(set(expected) - set(labels))]
    pairs, support, chosen = Counter(zip(expected, predicted, strict=True)), Counter(expected), Counter(predicted)
    classes = {
        label: {
            "precision": pairs[label, label] / (chosen[label] or 1),
            "recall": pairs[label, label] / (support[label] or 1),
            "f1": 2 * pairs[label, label] / (chosen[label] + support[label] or 1),
            "support": support[label],
        }
        for label in labels
    }
    present = [figures["f1"] for label, figures in classes.items() if support[label] or chosen[label]]
    return {
        "accuracy": sum(pairs[label, label] for label in labels) / len(expected),
        "macro_f1": sum(present) / len(present),
        "labels": labels,
        "classes": classes,
        "confusion_matrix": [[pairs[wanted, given] for given in labels] for wanted in labels],
    }
