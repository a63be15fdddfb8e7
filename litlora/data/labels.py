"""Labels: one spelling for each class, and whether the answers of a dataset come from a small set."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from litlora.chat_format.json_text import as_text
from litlora.options.data import MAX_LABELS

# pandas writes these once a column has a missing value, and a spreadsheet under a cell's format.
_WHOLE_NUMBER = re.compile(r"(-?\d+)(?:\.0+|,00?|(?:\.0+)?E\+00)")
_MISSING = re.compile(r"NaN|nan|<NA>|#N/A|#(DIV/0|VALUE|REF|NUM)!|#NAME\?")  # `NA` and `None` may be classes.
_FULL_STOP = re.compile(r"(?<=[^\W\d]{2})[.\N{IDEOGRAPHIC FULL STOP}]$")  # After a word, as a model writes it
_MAX_CHARACTERS = 64
# The labels are saved and uploaded with the adapter, so free text must not pass for them. In a field that isn't named
# like a class, an answer has to be short, and be given to several different prompts.
_MAX_WORDS, _MIN_PROMPTS, _MEAN_PROMPTS = 3, 2, 5
_MAX_RARE_SHARE = 0.1  # In a field that is so named, this share of the prompts may each have a class of their own.
_COUNTED_PROMPTS = MAX_LABELS * 10  # Of each answer. More would change no verdict.


def plain_label(value: Any) -> str:
    """Booleans and whole numbers are spelt alike, whichever program wrote them. A missing label is empty."""
    text = as_text(value).strip()
    if _MISSING.fullmatch(text):
        return ""
    if number := _WHOLE_NUMBER.fullmatch(text):
        return number[1]
    return text.lower() if text.lower() in ("true", "false") else text


def label_key(value: Any) -> str:
    """Equal for the spellings of one class."""
    text = unicodedata.normalize("NFKC", plain_label(value)).replace("\N{MINUS SIGN}", "-")
    return _FULL_STOP.sub("", " ".join(text.casefold().split()))


def usual_spellings(values: Iterable[Any]) -> dict[str, str]:
    """The commonest spelling of each class, by its key. Empty for a column of free text."""
    counts: Counter[str] = Counter()
    for value in values:
        counts[plain_label(value)] += 1
        if len(counts) > 10 * MAX_LABELS:
            return {}
    return {label_key(label): label for label, _ in reversed(counts.most_common())}


def sorted_labels(labels: Iterable[str]) -> list[str]:
    """Whole numbers come first, by their value."""
    return sorted(
        labels, key=lambda label: (0, int(label), label) if re.fullmatch(r"-?\d{1,18}", label) else (1, 0, label)
    )


@dataclass
class AnswerCounts:
    """Counts a dataset's answers for as long as they may be labels."""

    rows: Counter[str] = field(default_factory=Counter)
    _prompts: dict[str, set[int]] = field(default_factory=dict)
    _unnamed: set[str] = field(default_factory=set)  # The answers from fields that aren't named like a class
    _is_free_text: bool = False

    def add(self, answer: str | None, prompt: str, in_class_field: bool) -> None:
        """`answer` is None for a row that has anything but one plain answer."""
        if self._is_free_text:
            return
        if answer is None or len(answer) > _MAX_CHARACTERS or "\n" in answer:
            self._is_free_text = True
            return
        self.rows[answer] += 1
        if len(prompts := self._prompts.setdefault(answer, set())) < _COUNTED_PROMPTS:
            prompts.add(hash(prompt))
        if not in_class_field:
            self._unnamed.add(answer)
        self._is_free_text = len(self.rows) > MAX_LABELS

    def labels(self, known: Sequence[str] = ()) -> list[str]:
        """Empty unless the answers come from a small set. `known` labels stay, if the rows use any of them."""
        if self._is_free_text or self.rows.keys().isdisjoint(known):
            return self._own_labels()
        joined = sorted_labels({*known, *self.rows})
        return joined if len(joined) == len(known) or (self._own_labels() and len(joined) <= MAX_LABELS) else []

    def _own_labels(self) -> list[str]:
        counts = [len(prompts) for prompts in self._prompts.values()]
        if self._is_free_text or len(counts) < 2 or counts.count(1) > max(1, _MAX_RARE_SHARE * sum(counts)):
            return []
        wordy = {answer for answer in self.rows if len(answer.split()) > _MAX_WORDS}
        if doubtful := wordy | self._unnamed:
            is_rare = any(len(self._prompts[answer]) < _MIN_PROMPTS for answer in doubtful)
            if is_rare or wordy & self._unnamed or sum(counts) < _MEAN_PROMPTS * len(counts):
                return []
        return sorted_labels(self.rows)
