"""Every way of handing over the same rows gives the same examples."""

import csv
import gzip
import io
import json
import sys

import huggingface_hub
import pandas
import pytest

from litlora.chat_format.json_text import MAX_NESTING
from litlora.data import json_reader, readers
from litlora.data.readers import write_rows
from litlora.data.rows import MAX_ROW_CHARACTERS
from litlora.errors import DataError
from tests.data.stand_ins import chat, prepared, samples, trained

datasets = pytest.importorskip("datasets")

ROWS = [
    {"question": 'Say "hi", then; stop', "answer": "café\nau lait"},
    {"question": "2 + 2?", "answer": "4"},
    {"question": "NA", "answer": "a\u2028b"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
GOOD = '{"text": "fine"}\n'


def table(separator=",", header=("question", "answer"), **format):
    file = io.StringIO()
    csv.writer(file, delimiter=separator, lineterminator="\n", **format).writerows([header, *map(dict.values, ROWS)])
    return file.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


SAVED = {
    "plain.jsonl": LINES,
    "windows.JSONL": "\ufeff" + LINES.replace("\n", "\r\n \r\n"),
    "lines.json": LINES.rstrip("\n"),
    "array.jsonl": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "named.json": json.dumps({"tags": ["a"], "questions": ROWS}),
    "named_like_a_field.json": json.dumps({"conversations": ROWS}),
    "pandas.json": pandas.DataFrame(ROWS).to_json(),
    "columns.json": json.dumps(pandas.DataFrame(ROWS).to_dict("list")),
    "extra.jsonl": LINES.replace("}", ', "data": [{"text": "x"}]}'),
    "pretty.json": json.dumps(ROWS, indent=2),
    "pretty_rows.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "plain.csv": table(),
    "excel.csv": "\ufeffsep=;\r\n" + table(";").replace("\n", "\r\n") + ";\r\n;\r\n",
    "titled.csv": "Answer\nExported 2031,\n\n" + table(header=(" Question ", "ANSWER")),
    "quoted.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "joined.csv": table() + "question,answer\n",
    "tabs.csv": table("\t"),
    "plain.tsv.gz": gzip.compress(table("\t").encode()),
    "plain.parquet": pandas.DataFrame(ROWS).to_parquet(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it(tokenizer, tmp_path, name):
    assert trained(tokenizer, ROWS) == [row["answer"] + "<end>" for row in ROWS]
    assert samples(tokenizer, write(tmp_path / name, SAVED[name])) == samples(tokenizer, ROWS)


@pytest.mark.parametrize("chunk", range(1, 40, 3))
def test_json_rows_cross_chunks_anywhere(monkeypatch, chunk):
    monkeypatch.setattr(json_reader, "CHUNK_CHARACTERS", chunk)
    rows = [{"a": [True, None, -1.5e10, float("-inf")], "b": '\U0001f642"\\' * index} for index in range(6)]
    found = list(json_reader.read_json_rows(io.StringIO("[\n" + ",\n".join(map(json.dumps, rows)) + "]"), "f", bool))
    assert found == [(f"f, line {line}", row, 0) for line, row in enumerate(rows, start=2)]


def test_quotes_in_a_plain_tsv_are_text(tokenizer, tmp_path):
    path = write(tmp_path / "a.tsv", 'q\ta\nWho?\t"Me" she said\nAnd?\t"Open\n')
    assert trained(tokenizer, path) == ['"Me" she said<end>', '"Open<end>']


BROKEN = {
    "brace.jsonl": (GOOD + '{"text": "a"\n' + GOOD, "line 2: .*not valid JSON"),
    "quote.jsonl": (GOOD * 2 + '{"text": "a}\n' + GOOD, "line 3: .*not valid JSON"),
    "scalar.jsonl": (GOOD + '"a"\n', "line 2: A row should be a JSON object"),
    "cut.json": ("[\n" + GOOD, "ends before its closing"),
    "keys.jsonl": (GOOD + '{"question": "a"}', "line 2: Can't tell .* 'question'"),
    "misspelt.jsonl": ('{"q": "a", "a": "b"}\n{"q": "a", "anwser": "b"}', "line 2: Can't tell .* 'anwser'"),
    "turns.jsonl": ('{"role": "user", "text": "a"}\n{"role": "assistant", "text": "b"}', "line 1: .*one turn"),
    "labels.csv": ("review,sentiment\ngood,pos\ncontent,pos\nfine,pos\n", "line 2: .*'review', 'sentiment'"),
    "inner.csv": ('mr,ref\nx,"y\n|q|a|\n|1|2|\n|3|4|\n|5|6|"\n', "'mr', 'ref'"),
    "latin.jsonl": (GOOD.encode() + '{"text": "é"}'.encode("latin-1"), "line 2: .*not UTF-8"),
    "half.jsonl": (GOOD + '{"text": "\\ud83d"}', "line 2: .*half of a character"),
    "deep.jsonl": (GOOD + '{"text": "a", "x": ' + "[" * MAX_NESTING + "]" * MAX_NESTING + "}", "line 2: .*nests"),
    "deeper.jsonl": ('{"x": ' + "[" * 100_000, "line 1: .*nests"),
    "comma.csv": ('q,a\n"x\ny",z\nx,y,z\n', "line 4: The row has 3 cells"),
    "open.csv": ('q,a\nx,y\nx,"y\nx,y\n', "line 3: .*Close its quotes"),
    "twice.csv": ("q,a,a\nx,y,z\n", "twice"),
    "unknown.csv": ("Title\nmr;ref\nx;y\n", "'mr', 'ref'.*--data.prompt_field"),
    "empty.csv": ("", "no rows"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-12], "Can't read"),
    "bad.parquet": (LINES, "as Parquet"),
    "sheet.xls": ("PK", "Can't tell the format"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_explained(tokenizer, tmp_path, name):
    content, message = BROKEN[name]
    with pytest.raises(DataError, match=message) as error:
        prepared(tokenizer, write(tmp_path / name, content))
    assert name in str(error.value)


@pytest.mark.parametrize(
    "name, form", [("a.jsonl", GOOD + '{"text": "%s"}'), ("a.csv", "text\n%s"), ("a.txt", "a\n%s")]
)
def test_a_row_past_the_size_limit_is_refused(tokenizer, tmp_path, name, form):
    with pytest.raises(DataError, match="line 2: The row is longer than"):
        prepared(tokenizer, write(tmp_path / name, form % ("x" * (MAX_ROW_CHARACTERS + 1))))


def test_a_long_text_file_loses_nothing(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "DOCUMENT_CHARACTERS", 100)
    text = "\n".join(f"Line {number}." for number in range(50))
    spans = trained(tokenizer, write(tmp_path / "book.txt", text + "\n"))
    assert len(spans) > 1
    assert "".join(spans).replace("</s>", "") == text


def test_parquet_names_its_extra(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(DataError, match=r"litlora\[parquet\]"):
        prepared(tokenizer, write(tmp_path / "a.parquet", SAVED["plain.parquet"]))


@pytest.mark.parametrize(
    "name, content, answers",
    [
        (
            "a.csv",
            'prompt,completion\nQuiz,"So:\n| Question | Answer |\n|-|-|"\n',
            ["So:\n| Question | Answer |\n|-|-|"],
        ),
        ("a.tsv", "prompt\tcompletion\nMedia?\tvideo, text, audio\nHi\tHo\n", ["video, text, audio", "Ho"]),
        ("a.csv", "My title;;\nBy me, today;;\n;q;a\n0;x;y\n", ["y"]),
        ("a.jsonl", "\n".join(json.dumps(chat("P", text)["messages"]) for text in "RS"), ["R", "S"]),
        ("a.json", json.dumps([chat("P", text)["messages"] for text in "RS"]), ["R", "S"]),
        ("a.json", json.dumps({"prompt": chat("P")["messages"], "completion": [{"text": "R"}]}), ["R"]),
        ("a.csv", pandas.DataFrame([chat("P", 'It\'s "é"\n')]).to_csv(), ['It\'s "é"\n']),
    ],
)
def test_rows_are_found_in_an_awkward_file(tokenizer, tmp_path, name, content, answers):
    assert trained(tokenizer, write(tmp_path / name, content)) == [answer + "<end>" for answer in answers]


def test_a_wrapper_may_be_larger_than_a_row(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(json_reader, "MAX_ROW_CHARACTERS", 200)
    monkeypatch.setattr(json_reader, "CHUNK_CHARACTERS", 50)
    wrapper = {"tags": ["a"], "data": ROWS * 20, "version": 1}
    path = write(tmp_path / "a.json", json.dumps(wrapper, indent=1))
    assert samples(tokenizer, path) == samples(tokenizer, ROWS * 20)
    for content, message in [(wrapper | {"test": ROWS}, "second list"), (chat(*"ab" * 50), "row is longer")]:
        with pytest.raises(DataError, match=message):
            prepared(tokenizer, write(path, json.dumps(content)))


def test_columns_and_formatted_datasets_from_python(tokenizer):
    frame = pandas.DataFrame(ROWS)
    for data in (
        frame.to_dict("list"),
        frame.to_dict(),
        dict(frame),
        datasets.Dataset.from_list(ROWS).with_format("pandas"),
    ):
        assert samples(tokenizer, data) == samples(tokenizer, ROWS)


def calling(**arguments):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    return {"messages": [*chat("Go")["messages"], call]}


@pytest.mark.parametrize("wrap", [list, pandas.DataFrame, datasets.Dataset.from_list])
def test_rows_from_python_and_their_written_copy(base_tokenizer, tmp_path, wrap):
    blank = dict.fromkeys(["messages", "instruction", "input", "output"])
    rows = [calling(x=1), calling(y="z"), {"instruction": "Add", "output": "It is 4"}]
    data = wrap([blank | row for row in rows])
    write_rows(data, tmp_path / "copy.jsonl")
    assert samples(base_tokenizer, data) == samples(base_tokenizer, rows)
    assert samples(base_tokenizer, tmp_path / "copy.jsonl") == samples(base_tokenizer, rows)


def test_a_frame_of_arrays_and_missing_values(tokenizer):
    frame = pandas.read_parquet(io.BytesIO(pandas.DataFrame([chat("a", "b")]).to_parquet()))
    frame["system"] = pandas.array([None], dtype="string")
    assert samples(tokenizer, frame) == samples(tokenizer, [chat("a", "b")])


@pytest.mark.parametrize(
    "rows, message",
    [
        ({"train": ROWS}, "holds the splits"),
        (datasets.DatasetDict(a=datasets.Dataset.from_list(ROWS)), r"data\['a'\]"),
        ({"q": ["a"], "a": []}, "not columns of one length"),
        ([ROWS[0], 3], "row 2: .*not a int"),
        ([], "no rows"),
    ],
)
def test_unusable_python_data(tokenizer, rows, message):
    with pytest.raises(DataError, match=message):
        prepared(tokenizer, rows)


def write_named(folder, *names):
    return [write(folder / name, json.dumps({"text": name})) for name in names]


def files_used(data):
    splits = [split for split in (data.train, data.val) if split]
    return [data.tokenizer.decode(split.tokens[split.trained]).split("</s>")[:-1] for split in splits]


@pytest.mark.parametrize(
    "train, val, others",
    [
        (["train.jsonl"], ["valid.jsonl"], ["test.jsonl", "README.md", ".cache/train.json", "config.json"]),
        (["data/train-00000.json", "data/train-00001.json"], ["data/validation-00000.json"], []),
        (["train/a.jsonl", "train/b.jsonl"], ["val/a.jsonl"], ["test/a.jsonl"]),
        (["chats.jsonl"], ["chats_dev.jsonl"], []),
    ],
)
def test_a_folder_of_splits(tokenizer, tmp_path, train, val, others):
    write_named(tmp_path, *train, *val, *others)
    assert files_used(prepared(tokenizer, tmp_path, val_split_fraction=None)) == [train, val]
    assert files_used(prepared(tokenizer, tmp_path)) == [train]


@pytest.mark.parametrize(
    "train, val, others",
    [
        (["faq.md", "intro.md", "state.md", "test results.md", "training.md"], [], ["README.md"]),
        (["train.txt"], ["valid.txt"], ["notes.md"]),
        (["wiki.train.txt"], ["wiki.valid.txt"], ["wiki.test.txt"]),
    ],
)
def test_a_folder_of_documents(tokenizer, tmp_path, train, val, others):
    for name in train + val + others:
        write(tmp_path / name, name)
    data = prepared(tokenizer, tmp_path, val_split_fraction=None)
    assert files_used(data) == ([train, val] if val else [train])
    assert data.notes[0].startswith("Left out 1 file") and others[0] in data.notes[0]


def test_several_files_and_a_validation_file(tokenizer, tmp_path):
    *train, val = write_named(tmp_path, "test.json", "b.jsonl", "c.jsonl")
    data = prepared(tokenizer, train, val_path=str(val), val_split_fraction=None)
    assert files_used(data) == [["test.json", "b.jsonl"], ["c.jsonl"]]


def test_one_split_in_two_formats_is_not_merged(tokenizer, tmp_path):
    write_named(tmp_path, "train.jsonl", "train.csv")
    with pytest.raises(DataError, match="several formats"):
        prepared(tokenizer, tmp_path)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A dataset with two configurations. Returns the list of what was downloaded."""
    names = ["README.md", "main/train.jsonl", "main/validation.jsonl", "main/test.jsonl", "other/train.jsonl"]
    write_named(tmp_path, *names)
    downloaded = []

    def list_repo_files(repo_id, *, repo_type, token):
        if (repo_id, repo_type) != ("acme/sums", "dataset"):
            raise OSError("404 for an address with ?signature=secret")
        return names

    def hf_hub_download(repo_id, filename, *, repo_type, token, cache_dir):
        downloaded.append(filename)
        return str(tmp_path / filename)

    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_repo_files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hf_hub_download)
    return downloaded


def test_a_hub_dataset(tokenizer, hub):
    data = prepared(tokenizer, "acme/sums/main", val_split_fraction=None)
    assert files_used(data) == [["main/train.jsonl"], ["main/validation.jsonl"]]
    assert sorted(hub) == ["main/train.jsonl", "main/validation.jsonl"]
    assert files_used(prepared(tokenizer, "hf://datasets/acme/sums/main/test.jsonl")) == [["main/test.jsonl"]]


@pytest.mark.parametrize(
    "name, message",
    [("acme/sums", "acme/sums/FOLDER"), ("acme/none", "can't be downloaded"), ("acme/sums.jsonl", "Check the path")],
)
def test_hub_errors(tokenizer, hub, name, message):
    with pytest.raises(DataError, match=message) as error:
        prepared(tokenizer, name)
    assert "secret" not in str(error.value)
    assert not hub


def test_numbers_in_a_frame_are_trained_as_typed(tokenizer, tmp_path):
    def frame(answers, dtype):
        return pandas.DataFrame({"q": ["P"] * len(answers), "a": pandas.Series(answers, dtype=dtype)})

    for dtype in ("float32", "Float32", "float64"):
        assert trained(tokenizer, frame([0.1, 1e-5, 2], dtype)) == ["0.1<end>", "0.00001<end>", "2.0<end>"]
        assert trained(tokenizer, frame([1, None, 3], dtype)) == ["1<end>", "3<end>"]
    frame([0.1], "float32").to_parquet(path := tmp_path / "a.parquet")
    assert trained(tokenizer, path) == ["0.1<end>"]
