"""Counts of the rows that were read, skipped or changed, and the notes that report them."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from litlora.chat_format.dialects import simplified
from litlora.data.examples import DataKind
from litlora.data.labels import AnswerCounts
from litlora.data.masks import UNDESIRABLE
from litlora.data.objective_rows import RewardRow
from litlora.data.schema import CLASSES, RowSchema, how_to_predict

_PAIRS_UNUSED = (
    "The rows are preference pairs, but this run is supervised, and ignores their rejected answers. "
    "To learn from both, give --objective dpo (or simpo, orpo or kto)."
)


def count_of(count: int, noun: str = "row") -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_rows(numbers: Sequence[int]) -> str:
    listed = ", ".join(map(str, numbers[:5])) + (", ..." if len(numbers) > 5 else "")
    return f"row {listed}" if len(numbers) == 1 else f"rows {listed}"


def wrapped(note: str) -> str:
    """A note that is too long for a line goes on, indented, in the next."""
    return textwrap.fill(note, 100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)


@dataclass
class DataStats:
    """Rows count from 1, on through all the files. The dicts hold row numbers by reason."""

    name: str
    rows: int = 0
    schemas: Counter[RowSchema] = field(default_factory=Counter)
    columns: dict[str, None] = field(default_factory=dict)
    mask_fields: set[str] = field(default_factory=set)
    skipped: defaultdict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    remarks: defaultdict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    refused: defaultdict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    first_refused: str | None = None  # Its file and line.
    earlier_answers: int = 0  # In text rows, those before the last response marker.
    answers: AnswerCounts = field(default_factory=AnswerCounts)
    rows_by_file: Counter[int] = field(default_factory=Counter)
    kind: DataKind = "answers"
    fields_read: dict[str, str] = field(default_factory=dict)  # Beside the schemas', with what each holds
    has_pairs: bool = False
    for_rewards: dict[int, RewardRow] = field(default_factory=dict)  # By row

    @property
    def skipped_count(self) -> int:
        return sum(map(len, self.skipped.values()))

    def notes(self) -> list[str]:
        described = Counter[str]()
        for schema, count in self.schemas.items():
            described[(replace(schema, response=None) if self.kind == "prompts" else schema).describe()] += count
        found = [text + f" ({count_of(count)})" * (len(described) > 1) for text, count in described.most_common(5)]
        used = {name for schema in self.schemas for name in (*schema.main_fields, *schema.extra_fields.values())}
        if UNDESIRABLE in self.skipped:
            used |= {name for schema in self.schemas for name in schema.verdicts}
        used |= self.fields_read.keys()
        unused_title = "Only for the rewards" if self.kind == "prompts" else "Not used"
        more = "".join(f", {part} in {name!r:.40}" for name, part in self.fields_read.items())
        masks = ", ".join(f"{name!r:.40}" for name in sorted(self.mask_fields))
        unused = ", ".join(f"{name!r:.40}" for name in self.columns if name not in used | self.mask_fields)
        notes = [
            f"Fields: {'; '.join(found)}{more}{masks and f', masks in {masks}'}."
            f"{unused and f' {unused_title}: {unused}.'}",
            *self.skip_notes(),
            *(f"In {count_of(len(rows))} ({first_rows(rows)}), {remark}." for remark, rows in self.remarks.items()),
        ]
        classes = [name for name in self.columns if name not in used and simplified(name) in CLASSES]
        if classes and self.kind == "answers" and all(schema.text for schema in self.schemas):
            notes.append(how_to_predict(classes[0]))
        if self.kind == "answers" and self.has_pairs:
            notes.append(_PAIRS_UNUSED)
        elif self.kind == "answers" and UNDESIRABLE in self.skipped:
            notes.append("This run is supervised. To learn from the answers to avoid too, give --objective kto.")
        return [f"Read {count_of(self.rows)} from {self.name}.", *map(wrapped, notes)]

    def skip_notes(self) -> list[str]:
        return [f"Skipped {count_of(len(rows))} ({first_rows(rows)}): {why}." for why, rows in self.skipped.items()]
