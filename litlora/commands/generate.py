"""`litlora generate`."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from litlora.commands.load import answering_source, loaded
from litlora.commands.terminal import printable, show_side_by_side, show_stream, warn
from litlora.data.conversations import is_empty, with_system_prompt
from litlora.data.readers import progress_bar
from litlora.data.sources import Splits, find_files, is_local
from litlora.data.stats import count_of
from litlora.errors import DataError, InputError
from litlora.generation.sampling import AnswerText
from litlora.inference.answers import AnswerBatch, GenerationRequest
from litlora.inference.classify import LabelSet
from litlora.inference.llm import LLM
from litlora.inference.predictions import check_output, write_predictions
from litlora.inference.prompts import (
    Prompt,
    Question,
    as_messages,
    encode,
    read_messages_option,
    read_prompt_file,
    read_tools_option,
)
from litlora.inference.source import ModelSource
from litlora.options.inference import GenerateOptions
from litlora.options.keywords import GenerateKeywords
from litlora.options.parser import PathLike, check_options

Record = dict[str, Any]
# The columns that `output` adds, by the key of a record
_COLUMNS = {
    "answer": "prediction",
    "confidence": "confidence",
    "base_answer": "base_prediction",
    "base_confidence": "base_confidence",
}


def generate(checkpoint_dir: PathLike, **options: Unpack[GenerateKeywords]) -> list[dict[str, Any]]:
    """Print a model's answers, and return the records that `--json` prints.

    Args:
        **options: Those of `litlora generate --help all`.
    """
    settings = check_options(GenerateOptions, {"checkpoint_dir": checkpoint_dir, **options})
    source = answering_source(settings, temperature_given="temperature" in options)
    labels = LabelSet.of(source, settings.labels) if settings.is_classifying else None
    questions = _questions(source, settings)
    prompts = [_encode(source, each, labels, settings) for each in questions if not _is_unasked(each)]
    asked = [prompt for prompt in prompts for _ in range(settings.num_samples)]
    requests = [GenerationRequest(prompt, settings.max_new_tokens, number) for number, prompt in enumerate(asked)]

    records, rows = [], []
    with loaded(source, settings) as llm:
        if len(requests) == len(questions) == 1 and not (
            settings.json or settings.compare or settings.output or labels
        ):
            batch = AnswerBatch(llm.engine(), llm.tokenizer, requests, settings)
            show_stream(text for _, text in batch)
            records.append({"prompt": questions[0].prompt} | _generated(*batch.answers))
        else:
            for question, record in _records(questions, _answers(llm, requests, labels, settings), settings):
                rows.append((question.fields, _predicted(record)))
                if not _is_blank(question):
                    records.append(record)
                    _show(record, settings)
    if settings.output:
        write_predictions(Path(settings.output).expanduser(), rows)
        warn(f"Wrote {count_of(len(rows))} to {settings.output}.")
    if cut := sum(not record["finished"] for record in records):
        which = "The answer was" if len(records) == 1 else f"Of {len(records):,} answers, {cut:,} were"
        warn(f"{which} cut short by --max_new_tokens {settings.max_new_tokens} or the context length.")
    return records


def _questions(source: ModelSource, settings: GenerateOptions) -> list[Question]:
    tools = read_tools_option(settings.tools)
    if settings.prompt is not None:
        return [Question("", settings.prompt, tools)]
    if settings.messages is not None:
        return [Question("", read_messages_option(settings.messages), tools)]
    name, options = str(settings.prompt_file), source.data_options({"encoding": settings.data.encoding})
    found = find_files(name, "test", None) if is_local(name) else Splits(test=[Path(name)])
    for note in found.notes():
        warn(note)
    if settings.output:
        check_output(Path(settings.output).expanduser(), found.test, settings.overwrite)
    questions = _up_to((each for file in found.test for each in read_prompt_file(file, options)), settings.limit)
    while questions and _is_blank(questions[-1]):
        questions.pop()
    if all(map(_is_unasked, questions)):
        raise DataError(f"There are no prompts in {settings.prompt_file}. Check that it was saved in full.")
    if empty := [each.place for each in questions if _is_unasked(each) and (settings.output or not _is_blank(each))]:
        warn(f"No prompt, and so no answer, in {count_of(len(empty))}. The first is at: {empty[0]}.")
    return [question._replace(tools=question.tools or tools) for question in questions]


def _up_to(questions: Iterable[Question], limit: int | None) -> list[Question]:
    """Only rows with a prompt count."""
    taken, count = [], 0
    for question in questions:
        taken.append(question)
        if (count := count + bool(question.prompt)) == limit:
            break
    return taken


def _is_unasked(question: Question) -> bool:
    """A file's row without a prompt keeps its place. An empty `--prompt` is an error."""
    return bool(question.place) and not question.prompt


def _is_blank(question: Question) -> bool:
    """A row with nothing in it has a place only in a table."""
    return _is_unasked(question) and all(map(is_empty, question.fields.values()))


def _encode(source: ModelSource, question: Question, labels: LabelSet | None, settings: GenerateOptions) -> Prompt:
    prompt = question.prompt
    try:
        if settings.sys_prompt and prompt:
            prompt = with_system_prompt(as_messages(prompt), settings.sys_prompt)
        encoded = encode(source, prompt, question.tools, question.variables, question.is_filled)
        return replace(encoded, tokens=labels.stem(encoded.tokens)) if labels else encoded
    except InputError as error:
        raise (DataError(f"{question.place}: {error}") if question.place else error) from None


def _answers(
    llm: LLM, requests: list[GenerationRequest], labels: LabelSet | None, settings: GenerateOptions
) -> Iterator[Record]:
    def of(model: LLM) -> Iterator[Record]:
        if labels is None:
            return map(_generated, model.answers(requests, settings, settings.batch_size))
        choices = labels.choose(model.model, [request.prompt.tokens for request in requests], settings.batch_size)
        return (_chosen(choice, labels) for choice in choices)

    answers = of(llm)
    if settings.compare:
        answers = (
            own | {f"base_{key}": base[key] for key in ("answer", "confidence") if key in base}
            for own, base in zip(answers, of(llm.base), strict=True)
        )
    return iter(progress_bar("answers", iterable=answers, total=len(requests))) if settings.output else answers


def _generated(answer: AnswerText) -> Record:
    return {"answer": answer.text, "tokens": answer.tokens, "finished": answer.stopped}


def _chosen(choice: dict[str, Any], labels: LabelSet) -> Record:
    tokens = len(labels.answers[labels.labels.index(choice["label"])])
    figures = {key: choice[key] for key in ("confidence", "probabilities")}
    return {"answer": choice["label"], "tokens": tokens, "finished": True} | figures


def _records(
    questions: list[Question], answers: Iterator[Record], settings: GenerateOptions
) -> Iterator[tuple[Question, Record]]:
    """In the file's order. A row without a prompt has the same keys as the others, and no answer."""
    nothing: Record = {"answer": None, "tokens": 0, "finished": True}
    nothing |= dict.fromkeys(["confidence", "probabilities"] * settings.is_classifying)
    nothing |= dict.fromkeys(["base_answer", *["base_confidence"] * settings.is_classifying] * settings.compare)
    for question in questions:
        for _ in range(settings.num_samples):
            yield question, {"prompt": question.prompt} | (nothing if _is_unasked(question) else next(answers))


def _predicted(record: Record) -> Record:
    values = {column: record[key] for key, column in _COLUMNS.items() if key in record}
    return {column: f"{value:.4f}" if isinstance(value, float) else value for column, value in values.items()}


def _show(record: Record, settings: GenerateOptions) -> None:
    if settings.json:
        print(json.dumps(record), flush=True)
    if settings.json or settings.output:
        return
    if settings.prompt_file:
        prompt = record["prompt"]
        print(printable(f">> {prompt if isinstance(prompt, str) else prompt[-1]['content']}"))

    def text(side: str) -> str:
        answer, confidence = record[f"{side}answer"] or "", record.get(f"{side}confidence")
        return answer if confidence is None else f"{answer} ({confidence:.1%})"

    if settings.compare:
        show_side_by_side({"Base": text("base_"), "Tuned": text("")})
    else:
        print(printable(text("")), end="\n\n", flush=True)
