"""One split of the user's data, from its rows to its examples."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, groupby, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from litlora.chat_format.dialects import simplified
from litlora.chat_format.json_text import JsonText, as_text
from litlora.chat_format.template import TemplateRefusal
from litlora.data.conversations import Conversation, Document, NothingToTrain, read_content
from litlora.data.examples import DataKind, TracedExamples
from litlora.data.labels import label_key, plain_label, usual_spellings
from litlora.data.masks import UNDESIRABLE, refuse_unread_masks
from litlora.data.objective_rows import ObjectiveRows, RowContent
from litlora.data.preference_rows import LabelledRows, PairRows, has_rejected_answer
from litlora.data.prompt_rows import PromptRows
from litlora.data.readers import IN_MEMORY, progress_bar, read_file, read_python_rows, records_of
from litlora.data.render import Rendered, Renderer
from litlora.data.row_schema import RowSchemas, normalise_row
from litlora.data.rows import Row, SchemaTest
from litlora.data.schema import LABELS, Recognizer, RowSchema
from litlora.data.stats import DataStats, count_of, first_rows
from litlora.data.tokenize import tokenize
from litlora.errors import DataError
from litlora.options.data import DataOptions

_LOOK_AHEAD_ROWS = 20
_LABEL_ROWS_PAST_LIMIT = 10_000  # With a limit, a label column is judged by this many more rows.
_RESPELT = "the label differs from the usual one in case, spaces, a full stop or Unicode form, and is taken as that"
_ROWS = {"answers": ObjectiveRows, "pairs": PairRows, "labelled": LabelledRows, "prompts": PromptRows}
_MAX_REMARKS = 30  # Every row could have a key of its own.


class _Normalised(NamedTuple):
    place: str
    fields: dict[str, Any]
    file: int
    given: dict[str, Any]  # The fields as the file has them


@dataclass(frozen=True)
class Dataset:
    """Rows are streamed, and can be read again, so that none need be kept."""

    name: str
    read_rows: Callable[[SchemaTest], Iterable[Row]]
    options: DataOptions
    limit: int | None = None  # Reading stops after this many rows that are not skipped.
    labels: Sequence[str] = ()  # Known from elsewhere. A row's label takes its spelling from these
    path_ends: Sequence[int] = ()  # For each of `data.path`, how many of the files it and those before it gave
    kind: DataKind = "answers"

    @classmethod
    def of_files(cls, files: list[Path], options: DataOptions, name: str | None = None) -> "Dataset":
        name = name or ", ".join(map(str, files[:3])) + (f" and {len(files) - 3} more" if len(files) > 3 else "")

        def read_rows(is_schema: SchemaTest) -> Iterator[Row]:
            for index, file in enumerate(files):
                yield from (Row(row.place, row.fields, index) for row in read_file(file, is_schema, options.encoding))

        return cls(name, read_rows, options)

    @classmethod
    def in_memory(cls, rows: object, options: DataOptions, name: str = IN_MEMORY) -> "Dataset":
        def read_rows(_: SchemaTest) -> Iterator[Row]:
            total = len(rows) if hasattr(rows, "__len__") else None
            return read_python_rows(progress_bar("rows", iterable=records_of(rows), total=total), name)

        return cls("memory" if name == IN_MEMORY else name.lower(), read_rows, options)

    def is_single_turn(self) -> bool:
        contents = (content for _, row in self._contents(DataStats(self.name)) for content in row.contents)
        return all(isinstance(content, Document) or content.is_single_turn for content in contents)

    def tokenize(self, renderer: Renderer) -> tuple[TracedExamples, DataStats]:
        stats = DataStats(self.name, kind=self.kind)
        examples = tokenize(self._render(renderer, stats), renderer.tokenizer, renderer.max_length, stats)
        _check_lost_rows(stats)
        return examples, stats

    def _contents(self, stats: DataStats) -> Iterator[tuple[_Normalised, RowContent]]:
        recognizer, for_objective = Recognizer(self.options), _ROWS[self.kind](self.options)
        stats.fields_read = for_objective.fields_read

        def is_schema(columns: tuple[str, ...]) -> bool:
            may_lack = self.options.response_field or "response"
            return recognizer.is_schema(columns) or (
                self.kind == "prompts" and recognizer.is_schema((*columns, may_lack))
            )

        def read(fields: dict[str, Any]) -> Conversation | Document:
            fields = normalise_row(fields, self.options)
            return read_content(fields, schemas.of(fields), self.options)

        rows = (self._normalise_row(row, for_objective) for row in self.read_rows(is_schema))
        first = list(islice(rows, _LOOK_AHEAD_ROWS))
        schemas = RowSchemas(recognizer, [row.fields for row in first], lambda: self._reread(recognizer))
        for row in _announcing_files(chain(first, rows), schemas):
            stats.rows += 1
            stats.rows_by_file[row.file] += 1
            try:
                schema = schemas.of(row.fields)
                stats.schemas[schema] += 1
                if len(stats.columns) < 30:
                    stats.columns |= dict.fromkeys(row.fields if self.kind == "answers" else row.given)
                    stats.has_pairs |= has_rejected_answer(row.given)
                fields = self._with_usual_label(row.fields, schema, stats) if schema.is_labelled else row.fields
                content = read_content(fields, schema, self.options)
                if self.kind == "answers":
                    _count_answer(content, schema, stats)
                _require_label(content, self.options.labels)
                if isinstance(content, Conversation) and len(row.fields) > 1:
                    _refuse_unread_masks(row.fields, schema, content)
                    stats.mask_fields.update(content.mask_fields)
                yield row, for_objective.complete(row.given, content, read)
            except NothingToTrain as reason:
                stats.skipped[str(reason)].append(stats.rows)
            except DataError as error:
                raise DataError(f"{row.place}: {for_objective.explain(str(error), row.given)}") from None
            if self.limit is not None and stats.rows - stats.skipped_count >= self.limit:
                return

    def _with_usual_label(self, fields: dict[str, Any], schema: RowSchema, stats: DataStats) -> dict[str, Any]:
        name = str(schema.response)
        if isinstance(value := fields.get(name), list | dict):
            return fields
        known = self.options.labels or self.labels
        if (label := as_text(value).strip()) not in known and (label := plain_label(value)) and label not in known:
            if (usual := self._spellings.get(label_key(label), label)) != label:
                stats.remarks[_RESPELT].append(stats.rows)
            label = usual
        return fields | {name: label}

    @cached_property
    def _spellings(self) -> dict[str, str]:
        """Only the whole column tells `Positive` among `positive` from the reverse, so it is read ahead, once."""
        named = self.options.response_field
        is_label = lru_cache(maxsize=1024)(lambda name: simplified(name) in ([simplified(named)] if named else LABELS))
        rows = self._reread(Recognizer(self.options))
        column = (value for row in rows for name, value in row.items() if is_label(name))
        return usual_spellings(column) | {label_key(label): label for label in self.options.labels or self.labels}

    def _reread(self, recognizer: Recognizer) -> Iterator[dict[str, Any]]:
        rows = islice(self.read_rows(recognizer.is_schema), self.limit and self.limit + _LABEL_ROWS_PAST_LIMIT)
        with suppress(DataError):  # A bad row is reported, with its own line, when the main reading reaches it.
            yield from (normalise_row(row.fields, self.options) for row in rows)

    @cached_property
    def _first_answers(self) -> list[str]:
        """These show whether the file ends its answers with a stop token as a rule."""
        contents = (row.contents[0] for _, row in islice(self._contents(DataStats(self.name)), _LOOK_AHEAD_ROWS))
        return [each.messages[each.answers[-1]]["content"] for each in contents if isinstance(each, Conversation)]

    def _normalise_row(self, row: Row, for_objective: ObjectiveRows) -> _Normalised:
        try:
            fields = normalise_row(for_objective.first(row.fields), self.options)
        except DataError as error:
            raise DataError(f"{row.place}: {error}") from None
        return _Normalised(row.place, fields, row.file, row.fields)

    def _render(self, renderer: Renderer, stats: DataStats) -> Iterator[tuple[int, Rendered]]:
        for row, (contents, values, for_rewards, prefill) in self._contents(stats):
            try:
                sides = [
                    renderer.render(content, lambda: self._first_answers, value, prefill)
                    for content, value in zip_longest(contents, values)
                ]
            except TemplateRefusal as refusal:
                if self.options.skip_refused_rows:
                    stats.skipped[f"the chat template {refusal}"].append(stats.rows)
                else:
                    stats.refused[str(refusal)].append(stats.rows)
                    stats.first_refused = stats.first_refused or row.place
                continue
            for remark in dict.fromkeys(chain(*map(_remarks, contents), *(side.remarks for side in sides))):
                if remark in stats.remarks or len(stats.remarks) < _MAX_REMARKS:
                    stats.remarks[remark].append(stats.rows)
            if isinstance(contents[0], Document):
                stats.earlier_answers += contents[0].earlier_answers
            if for_rewards is not None:
                stats.for_rewards[stats.rows] = for_rewards
            if not stats.refused:  # After a refusal, the rest is read only to count them.
                yield from ((stats.rows, side) for side in sides)


def _announcing_files(rows: Iterable[_Normalised], schemas: RowSchemas) -> Iterator[_Normalised]:
    for _, of_file in groupby(rows, key=lambda row: row.file):
        first = list(islice(of_file, _LOOK_AHEAD_ROWS))
        schemas.start_file([row.fields for row in first])
        yield from chain(first, of_file)  # noqa: B031 (it goes on after the first rows)


def _count_answer(content: Conversation | Document, schema: RowSchema, stats: DataStats) -> None:
    if isinstance(content, Document):
        stats.answers.add(None, content.text, False)
    else:
        stats.answers.add(
            content.only_answer, content.messages[content.answers[0] - 1]["content"], schema.has_class_field
        )


def _require_label(content: Conversation | Document, labels: list[str] | None) -> None:
    if labels and (answer := None if isinstance(content, Document) else content.only_answer) not in labels:
        what = "The row's answer" if answer is None else f"The answer {answer!r:.60}"
        raise DataError(
            f"{what} is not one of --data.labels {labels!r:.200}. Correct the row or that list. If the list is from "
            "an earlier run's recipe, give --data.labels null."
        )


def _refuse_unread_masks(fields: dict[str, Any], schema: RowSchema, conversation: Conversation) -> None:
    if len(conversation.answers) < 2 or "input_ids" in fields:  # Beside token ids, masks are by token.
        return
    used = {*schema.main_fields, *schema.extra_fields.values(), *conversation.mask_fields}
    roles = [message["role"] for message in conversation.messages]
    counts = {len(roles), len(roles) - roles.count("system"), roles.count("assistant")}
    if isinstance(turns := fields.get(schema.messages or ""), list):
        counts.add(len(turns))
    refuse_unread_masks({name: value for name, value in fields.items() if name not in used}, counts)


def _remarks(content: Conversation | Document) -> Iterator[str]:
    if isinstance(content, Document):
        if content.earlier_answers:
            yield "the response marker occurs more than once, and only the last answer is trained"
        if content.ends_in_a_prompt:
            yield "another prompt seems to follow the last response marker, and is trained as part of the answer"
        return
    for key in content.unread:
        yield f"a turn has the key {key!r:.40}, which is not used"
    if content.messages[0]["role"] == "assistant":
        yield "the assistant speaks first, and that turn is only context"
    if content.answers[-1] < len(content.messages) - 1:
        yield "the turns after the last answer are left out"
    if any(JsonText in map(type, message.values()) for message in content.messages if message["role"] != "tool"):
        yield "a list or object stands where text is expected, and is written as JSON"


def _check_lost_rows(stats: DataStats) -> None:
    if not stats.rows:
        raise DataError(f"There are no rows in {stats.name}. Check that the data was exported in full.")
    if stats.refused:
        raise DataError(_explain_refusals(stats))
    kept = stats.rows - stats.skipped_count
    if not kept or stats.skipped_count - len(stats.skipped.get(UNDESIRABLE, ())) > kept:
        raise DataError(
            f"{stats.skipped_count:,} of the {count_of(stats.rows)} in {stats.name} would be lost. "
            f"{' '.join(stats.skip_notes())} Fix those rows, or change the option that is named."
        )
    if stats.earlier_answers > kept:
        raise DataError(
            f"{stats.earlier_answers:,} of the {stats.earlier_answers + kept:,} answers in {stats.name} would be "
            "lost, since only what follows a row's last --data.response_marker is trained. Give each answer a row "
            "of its own, put the turns in `messages`, or remove the option to train on every token."
        )


def _explain_refusals(stats: DataStats) -> str:
    causes = [f"In {count_of(len(rows))} ({first_rows(rows)}) it {why}." for why, rows in stats.refused.items()]
    remedies = [
        "change those rows",
        "give a template that can with --data.chat_template FILE",
        "use --data.prompt_style plain, which renders everything",
        "leave the rows out with --data.skip_refused_rows true",
    ]
    if any("the reasoning" in why for why in stats.refused):
        remedies.insert(0, "train without the reasoning fields with --data.keep_reasoning false")
    return (
        f"The chat template can't render {sum(map(len, stats.refused.values())):,} of the {count_of(stats.rows)} in "
        f"{stats.name}. {' '.join(causes[:5])} The first is at: {stats.first_refused}. "
        f"You can {'; '.join(remedies[:-1])}; or {remedies[-1]}."
    )
