"""One split of the user's data, from its rows to its examples."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from litlora.checkpoint.template import TemplateRefusal
from litlora.data.conversations import Conversation, Document, NothingToTrain, is_empty, read_content
from litlora.data.layouts import Layout, Recognizer
from litlora.data.ledger import Ledger, count_of, first_rows
from litlora.data.python_rows import IN_MEMORY, read_python_rows, records_of
from litlora.data.readers import progress_bar, read_file
from litlora.data.rows import LayoutTest, Row
from litlora.data.samples import Rendered, Renderer
from litlora.data.store import TracedExamples
from litlora.data.tokens import tokenize
from litlora.errors import DataError
from litlora.options.data import DataOptions


@dataclass(frozen=True)
class Dataset:
    """Rows are streamed, and can be read again, so that none need be kept."""

    name: str
    read_rows: Callable[[LayoutTest], Iterable[Row]]
    options: DataOptions

    @classmethod
    def of_files(cls, files: list[Path], options: DataOptions, name: str | None = None) -> "Dataset":
        name = name or ", ".join(map(str, files[:3])) + (f" and {len(files) - 3} more" if len(files) > 3 else "")
        return cls(name, lambda is_layout: (row for file in files for row in read_file(file, is_layout)), options)

    @classmethod
    def in_memory(cls, rows: object, options: DataOptions) -> "Dataset":
        def read_rows(_: LayoutTest) -> Iterator[Row]:
            total = len(rows) if hasattr(rows, "__len__") else None
            return read_python_rows(progress_bar("rows", iterable=records_of(rows), total=total), IN_MEMORY)

        return cls("memory", read_rows, options)

    def is_single_turn(self) -> bool:
        contents = self._contents(Ledger(self.name))
        return all(isinstance(content, Document) or content.is_single_turn for _, content in contents)

    def tokenize(self, renderer: Renderer) -> tuple[TracedExamples, Ledger]:
        ledger = Ledger(self.name)
        examples = tokenize(self._render(renderer, ledger), renderer.tokenizer, renderer.max_length, ledger)
        if not ledger.rows:
            raise DataError(f"There are no rows in {self.name}. Check that the data was exported in full.")
        if ledger.refused:
            raise DataError(_explain_refusals(ledger))
        if 2 * ledger.skipped_count > ledger.rows:
            raise DataError(
                f"{ledger.skipped_count:,} of the {count_of(ledger.rows)} in {self.name} would be lost. "
                f"{' '.join(ledger.skip_notes())} Mend those rows, or change the option that is named."
            )
        return examples, ledger

    def _contents(self, ledger: Ledger) -> Iterator[tuple[Row, Conversation | Document]]:
        recognizer = Recognizer(self.options)
        for row in self.read_rows(recognizer.is_layout):
            ledger.rows += 1
            try:
                layout = _layout_of(row, recognizer)
                ledger.layouts[layout] += 1
                if len(ledger.columns) < 30:
                    ledger.columns |= dict.fromkeys(row.fields)
                yield row, read_content(row.fields, layout, self.options)
            except NothingToTrain as reason:
                ledger.skipped[str(reason)].append(ledger.rows)
            except DataError as error:
                raise DataError(f"{row.place}: {error}") from None

    def _render(self, renderer: Renderer, ledger: Ledger) -> Iterator[tuple[int, Rendered]]:
        for row, content in self._contents(ledger):
            try:
                rendered = renderer.render(content)
            except TemplateRefusal as refusal:
                if self.options.skip_refused_rows:
                    ledger.skipped[f"the chat template {refusal}"].append(ledger.rows)
                else:
                    ledger.refused[str(refusal)].append(ledger.rows)
                    ledger.first_refused = ledger.first_refused or row.place
                continue
            if isinstance(content, Conversation):
                if content.messages[0]["role"] == "assistant":
                    ledger.remarks["the assistant speaks first, and that turn is only context"].append(ledger.rows)
                if content.answers[-1] < len(content.messages) - 1:
                    ledger.remarks["the turns after the last answer are left out"].append(ledger.rows)
            if not ledger.refused:  # After a refusal, the rest is read only to count them.
                yield ledger.rows, rendered


def _layout_of(row: Row, recognizer: Recognizer) -> Layout:
    if all(map(is_empty, row.fields.values())):
        raise NothingToTrain("the row is empty")
    layout = recognizer.layout_of(tuple(row.fields))
    if all(is_empty(row.fields[name]) for name in layout.main_fields):
        # A table that joins two layouts gives each row the other's columns as nulls.
        filled = tuple(name for name, value in row.fields.items() if not is_empty(value))
        with suppress(DataError):
            return recognizer.layout_of(filled)
    return layout


def _explain_refusals(ledger: Ledger) -> str:
    causes = [f"In {count_of(len(rows))} ({first_rows(rows)}) it {why}." for why, rows in ledger.refused.items()]
    remedies = [
        "change those rows",
        "give a template that can with --data.chat_template FILE",
        "use --data.prompt_style plain, which renders everything",
        "leave the rows out with --data.skip_refused_rows true",
    ]
    if any("the reasoning" in why for why in ledger.refused):
        remedies.insert(0, "train without the reasoning fields with --data.keep_reasoning false")
    return (
        f"The chat template can't render {sum(map(len, ledger.refused.values())):,} of the {count_of(ledger.rows)} in "
        f"{ledger.name}. {' '.join(causes[:5])} The first is at: {ledger.first_refused}. "
        f"You can {'; '.join(remedies[:-1])}; or {remedies[-1]}."
    )
