import json

import pytest

from litlora.data.inspect import describe
from litlora.errors import DataError, OptionError
from litlora.options.data import DataOptions
from tests.data.stand_ins import chat, prepared, samples, trained


def labelled(*labels, text="text", label="label"):
    return [{text: f"Item {number}", label: value} for number, value in enumerate(labels)]


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ([0, 1, 0, 1], "0 1 0 1"),
        ([-1, "1.0", -1.0, 1], "-1 1 -1 1"),
        (["1,0", "NaN", "1E+00", "#N/A", "-1", "-1", "\N{MINUS SIGN}1"], "1 1 -1 -1 -1"),
        ([False, "TRUE", "False", True], "false true false true"),
        (["SPAM", "Spam ", "Spam", "ham", "ham"], "Spam Spam Spam ham ham"),
        (["good", "Good.", "good", *["C", "C++"] * 2], "good good good C C++ C C++"),
    ],
)
def test_every_class_is_trained_in_one_spelling(given, wanted, tokenizer):
    assert trained(tokenizer, labelled(*given)) == [f"{label}<end>" for label in wanted.split()]
    assert prepared(tokenizer, labelled(*given)).labels == sorted(set(wanted.split()))


def test_a_named_label_field_is_read_as_it_is(tokenizer):
    rows = labelled("TRUE", "1.0")
    assert trained(tokenizer, rows, prompt_field="text", response_field="label") == ["TRUE<end>", "1.0<end>"]


def test_a_spreadsheets_file_equals_pairs(tokenizer, tmp_path):
    (path := tmp_path / "a.csv").write_bytes(
        b"\xef\xbb\xbfReviews;;\r\n;Label ;TEXT\r\n0;no;Bad\r\n;;\r\n1;yes;Good\r\n"
    )
    assert samples(tokenizer, path) == samples(tokenizer, [chat("Bad", "no"), chat("Good", "yes")])


def test_a_row_without_its_text_or_label_is_counted(tokenizer, tmp_path):
    paths = [tmp_path / "texts.jsonl", tmp_path / "labels.jsonl"]
    files = [[{"text": "A"}] * 25, [{"text": "B"}, {"text": "", "label": 1}, *labelled(0, 1)]]
    for path, rows in zip(paths, files, strict=True):
        path.write_text("\n".join(map(json.dumps, rows)))
    for order, first in ((paths, 26), (paths[::-1], 1)):
        report = describe(prepared(tokenizer, order))
        reasons = {first: "no answer to train on", first + 1: "the prompt is empty"}
        assert {each["row"]: each["reason"] for each in report["skipped"]} == reasons


def test_a_verdict_without_its_answer_is_no_class(tokenizer):
    whole = {"prompt": "P", "completion": "R", "label": True}
    assert trained(tokenizer, [{"prompt": "Q", "label": True}, whole, whole]) == ["R<end>"] * 2


def test_other_columns_never_take_the_texts_place(tokenizer):
    assert trained(tokenizer, [{"from": "ann", "source": "mail", "text": "Hi", "label": "ham"}]) == ["ham<end>"]
    with pytest.raises(DataError, match="may depend on"):
        prepared(tokenizer, [{"user": "ann", "sentence": "Hi", "label": "ham"}])


def test_another_class_column_is_pointed_out(tokenizer):
    rows = labelled("a", "b", "a", "b", label="topic")
    assert "--data.response_field topic" in " ".join(prepared(tokenizer, rows).notes)
    assert prepared(tokenizer, rows, response_field="topic").labels == ["a", "b"]


@pytest.mark.parametrize(
    ("field", "answers", "labels"),
    [
        ("label", [10, 2] * 5 + [1], ["1", "2", "10"]),
        ("answer", ["yes", "no"] * 5, ["no", "yes"]),
        ("label", ["Ann", "Bob", "Cy", *["nobody"] * 7], []),
        ("label", ["yes", "no"] * 20 + ["ask Ann about this one"], []),
        ("answer", ["yes", "no"] * 50 + ["hunter2"], []),
        ("answer", ["Ann", "Bob"] * 2, []),
        ("answer", ["The door code is 4711.", "Ask the desk."] * 20, []),
        ("label", list(range(201)) * 2, []),
    ],
)
def test_only_a_small_set_of_repeated_answers_is_labels(field, answers, labels, tokenizer):
    assert prepared(tokenizer, labelled(*answers, text="prompt", label=field)).labels == labels


def test_repeated_rows_make_no_labels_and_the_user_has_the_last_word(tokenizer):
    rows = labelled("Ann", "Bob") * 20
    assert prepared(tokenizer, rows).labels == prepared(tokenizer, labelled(0, 1, 0, 1), labels=[]).labels == []
    assert prepared(tokenizer, rows, labels=["bob", "ann", "cy"]).labels == ["bob", "ann", "cy"]
    with pytest.raises(DataError, match="row 2: The answer 'Bob' is not one of"):
        prepared(tokenizer, rows, labels=["Ann", "Cy"])


def test_a_template_and_a_system_prompt_make_the_turns(tokenizer):
    rows = [
        {"Title": "{body} {0}", "body": 7, "label": "a"},
        {"Title": "T", "body": None, "label": "b", "system": "Own"},
    ]
    found = samples(tokenizer, rows, prompt_template="{{{title}}}\\n{body}.", system_prompt="Sort")
    assert found == samples(
        tokenizer, [chat("{{body} {0}}\n7.", "a", system="Sort"), chat("{T}\n.", "b", system="Own")]
    )
    found = samples(tokenizer, rows[:1], prompt_template="Q: {text}", prompt_field="body")
    assert found == samples(tokenizer, [chat("Q: 7", "a")])
    with pytest.raises(DataError, match="prompt_template has the field 'txet'"):
        prepared(tokenizer, labelled(0), prompt_template="{txet}")
    with pytest.raises(OptionError, match="no place for"):
        prepared(tokenizer, [{"text": "A"}], system_prompt="Sort")


@pytest.mark.parametrize("template", ["{text.__class__}", "{text!r}", "{text:>9}", "{text[0]}", "{}", "{text", "Hi"])
def test_a_template_takes_only_names(template):
    with pytest.raises(OptionError, match="only a field's name"):
        DataOptions(prompt_template=template)


@pytest.mark.parametrize("options", [{}, {"prompt_template": "Is {review} good?"}])
def test_a_named_class_column_has_one_spelling_too(options, tokenizer):
    rows = labelled("good", "Good", "good", "#N/A", "bad", "bad", text="review", label="sentiment")
    assert prepared(tokenizer, rows, response_field="sentiment", **options).labels == ["bad", "good"]


@pytest.mark.parametrize(("text", "label"), [("review", "sentiment"), ("text", "target")])
def test_the_error_names_the_column_to_predict(text, label, tokenizer):
    rows = labelled(*[0, 1] * 5, text=text, label=label)
    with pytest.raises(DataError, match=f"give --data.response_field {label}"):
        prepared(tokenizer, rows)
    data = prepared(tokenizer, rows, response_field=label)
    assert (data.labels, data.train.row_count) == (["0", "1"], 10)


def test_labels_that_the_user_tells_apart_stay_apart(tokenizer):
    found = trained(tokenizer, labelled("mW", "MW", "NaN", ""), labels=["mW", "MW", "NaN"])
    assert found == ["mW<end>", "MW<end>", "NaN<end>"]
