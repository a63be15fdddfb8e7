"""`litlora evaluate`."""

import dataclasses
import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from typing_extensions import Unpack

from litlora.commands.load import loaded
from litlora.commands.terminal import printable, warn
from litlora.data.sources import find_files
from litlora.data.stats import count_of
from litlora.errors import DataError, OptionError
from litlora.inference.evaluate import EvaluationData
from litlora.inference.source import ModelSource
from litlora.options.data import DataOptions, rows_by_option
from litlora.options.inference import EvaluateOptions
from litlora.options.keywords import EvaluateKeywords
from litlora.options.parser import PathLike, check_options, flatten, take_rows

_SHOWN_MISTAKES = 10


class Evaluation(dict[str, Any]):
    """Has a short repr, since a notebook prints the value of a cell's last line."""

    def __repr__(self) -> str:
        return f"<evaluation: a dict with the keys {', '.join(self)}>"


def evaluate(checkpoint_dir: PathLike, **options: Unpack[EvaluateKeywords]) -> dict[str, Any]:
    """Print how an adapter and its base model do, or a plain model, and return what `--json` prints.

    Args:
        **options: Those of `litlora evaluate --help all`. `data` is a dict of its options, a path, or the rows.
            Without it or `tasks`, the run's held-out rows are used.
    """
    settings, given, rows = _read_options({"checkpoint_dir": checkpoint_dir, **options})
    has_data = rows is not None or settings.data.path is not None
    if given and not has_data:
        raise OptionError(f"data.{next(iter(given))} applies to --data. Name a file, or remove the option.")
    if settings.tasks and not has_data and (settings.stop or settings.max_new_tokens or not settings.exact_match):
        raise OptionError("stop, max_new_tokens and exact_match apply to --data. A task has its own, so remove them.")
    source = ModelSource.open(settings.checkpoint_dir, settings.base_model, settings.access_token)
    report, data, tasks = Evaluation(), None, None
    if has_data or not settings.tasks:
        data = _read_data(source, settings, given, rows) if has_data else EvaluationData.held_out(source, settings)
        report |= {"rows": data.rows, "trained_tokens": data.trained_tokens, "trained_on": data.trained_on}
        warn("\n".join(data.notes))
    if settings.tasks:
        tasks = _harness().Tasks(settings)

    with loaded(source, settings) as llm:
        models = {"model": llm} if source.adapter is None else {"tuned": llm}
        if source.adapter is not None and settings.compare:
            models = {"base": llm.base} | models
        for name, model in models.items():
            report[name] = {} if data is None else data.measure(model, settings)
            if tasks is not None:
                report[name]["tasks"] = tasks.measure(model)
    if settings.json:
        print(json.dumps(report))
    else:
        _show(report, list(models))
    return report


def _read_options(options: dict[str, Any]) -> tuple[EvaluateOptions, dict[str, Any], object | None]:
    """Also the `data.*` options that the caller set, which override the run's, and the rows if it gave those."""
    flat = flatten(EvaluateOptions, options)
    rows = take_rows(flat)
    if "val_path" in rows_by_option(rows):
        raise OptionError("evaluate reads the rows of --data in order, and holds none out. Remove data.val_path.")
    settings = check_options(EvaluateOptions, flat)
    given = {name: value for name, value in vars(settings.data).items() if f"data.{name}" in flat}
    if isinstance(options.get("data"), DataOptions):
        given = {name: value for name, value in given.items() if value != getattr(DataOptions(), name)}
    return settings, given, rows


def _read_data(
    source: ModelSource, settings: EvaluateOptions, given: Mapping[str, Any], rows: object | None
) -> EvaluationData:
    options = _data_options(source, settings, given)
    try:
        return EvaluationData.read(source, options, rows, settings)
    except DataError as error:
        named = [name for name in vars(options) if name not in given and f"--data.{name}" in str(error)]
        if inherited := [name for name in named if getattr(options, name) != getattr(DataOptions(), name)]:
            remedy = "name their own with --data.prompt_field and --data.response_field"
            if options.template and len(options.template.fields) > 1:
                remedy = "set --data.prompt_template to one of their own, or to null"
            raise DataError(
                f"{error} Here data.{inherited[0]} comes from the run: give the rows the fields of its data, or "
                f"{remedy}."
            ) from None
        raise


def _data_options(source: ModelSource, settings: EvaluateOptions, given: Mapping[str, Any]) -> DataOptions:
    options = source.data_options(given)
    if options.path is None or options.url:
        return options
    found = find_files(options.path, "test", settings.access_token, options)
    for note in found.notes():
        warn(note)
    return dataclasses.replace(options, path=list(map(str, found.test)))


def _harness() -> Any:
    try:
        from litlora.inference import harness
    except ModuleNotFoundError as error:
        raise OptionError(
            f"--tasks needs the extra litlora[eval] ({error}). Get it with: pip install lm_eval"
        ) from None
    return harness


def _show(report: Mapping[str, Any], models: list[str]) -> None:
    table = Table("", *(name.capitalize() for name in models), box=box.SIMPLE_HEAD)
    results = [report[name] for name in models]
    if "rows" in report:
        seen = f" ({len(report['trained_on']):,} of them trained on)" if report["trained_on"] else ""
        print(f"{count_of(report['rows'])}{seen}, {count_of(report['trained_tokens'], 'token')} to predict")
        table.add_row("Loss", *(f"{result['loss']:.4f}" for result in results))
        table.add_row("Perplexity", *(f"{result['perplexity']:,.3f}" for result in results))
    if results[0].get("answers"):
        shares = ((sum(answer["match"] for answer in r["answers"]), len(r["answers"])) for r in results)
        table.add_row(
            "Exact match", *(f"{matches / count:.1%} ({matches:,} of {count:,})" for matches, count in shares)
        )
    if "accuracy" in results[0]:
        table.add_row("Accuracy", *(f"{result['accuracy']:.1%}" for result in results))
        table.add_row("Macro F1", *(f"{result['macro_f1']:.3f}" for result in results))
    for task, figures in results[0].get("tasks", {}).items():
        for metric in figures:
            table.add_row(printable(f"{task} {metric}"), *(f"{r['tasks'][task][metric]:.4f}" for r in results))
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(table)
    if "accuracy" in results[-1]:
        print(f"By class, for the {'model' if models[-1] == 'model' else 'tuned model'}")
        console.print(_class_table(results[-1]))
        _show_confusions(results[-1], console)


def _class_table(result: Mapping[str, Any]) -> Table:
    table = _labelled_table(["Precision", "Recall", "F1", "Rows"])
    for label, figures in result["classes"].items():
        shares = (f"{figures[name]:.3f}" for name in ("precision", "recall", "f1"))
        table.add_row(printable(label), *shares, f"{figures['support']:,}")
    return table


def _show_confusions(result: Mapping[str, Any], console: Console) -> None:
    labels, matrix = list(map(printable, result["labels"])), result["confusion_matrix"]
    table = _labelled_table(labels)
    for label, counts in zip(labels, matrix, strict=True):
        table.add_row(label, *(f"{count:,}" for count in counts))
    if console.measure(table, options=console.options.update_width(10**6)).maximum <= console.width:
        print("Confusion matrix: a row for each expected label, and a column for each predicted one")
        console.print(table)
        return
    print("The confusion matrix is too wide to show, and is in --json. The commonest mistakes:")
    mistakes = Counter({(i, j): n for i, counts in enumerate(matrix) for j, n in enumerate(counts) if n and i != j})
    for (wanted, given), count in mistakes.most_common(_SHOWN_MISTAKES):
        print(f"{count:>7,}  {labels[wanted]} taken for {labels[given]}")


def _labelled_table(columns: list[str]) -> Table:
    return Table(Column(overflow="fold"), *(Column(name, justify="right") for name in columns), box=box.SIMPLE_HEAD)
