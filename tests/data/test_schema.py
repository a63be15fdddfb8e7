import json

import pytest

from litlora.data.inspect import describe
from litlora.errors import DataError, OptionError
from litlora.options.data import DataOptions
from tests.data.stand_ins import chat, prepared, samples, trained

ONE, TWO = chat("P", "R"), chat("P", "R", "Q", "S")
USER, ANSWER = ONE["messages"]
SAME = [
    ({"instruction": "P", "input": "", "output": "R", "text": "P R"}, ONE),
    ({"Instruction": "P", "INPUT": "I", "Output": "R"}, chat("P\n\nI", "R")),
    ({"instruction": "P", "context": "C", "response": "R", "category": "qa"}, chat("P\n\nC", "R")),
    ({"prompt": "P", "completion": "R", "source": "web", "system": None}, ONE),
    ({"Q": "P", "A": "R"}, ONE),
    ({"user_message": "P", "Assistant Response": "R"}, ONE),
    ({"input": "P", "target": "R"}, ONE),
    ({"src": "P", "tgt": "R"}, ONE),
    ({"question": "P", "answer": 0}, chat("P", "0")),
    ({"question": "P", "answer": {"é": True}}, chat("P", '{"é": true}')),
    ({"system_prompt": "S", "question": "P", "response": "R"}, chat("P", "R", system="S")),
    ({"instruction": "Q", "output": "S", "history": [["P", "R"]]}, TWO),
    ({"prompt": [USER], "completion": [ANSWER]}, ONE),
    ({"prompt": "P", "chosen": [USER, ANSWER], "rejected": [USER]}, ONE),
    ({"prompt": "P", "prompt_id": 7} | TWO, TWO),
    ({"system": "S"} | ONE, chat("P", "R", system="S")),
    ({"conversations": [USER, {"from": "gpt", "text": "preview", "value": "R"}]}, ONE),
    ({"messages": json.dumps([USER, ANSWER])}, ONE),
    ({"conversations": [{"from": "Human", "value": "P"}, {"from": "gpt", "value": "R", "weight": None}]}, ONE),
    ({"messages": [{"role": "developer", "content": "S"}, USER, ANSWER]}, chat("P", "R", system="S")),
    (chat([{"type": "text", "text": "P"}, {"type": "text", "text": "Q"}], ["R"]), chat("PQ", "R")),
    ({"system": [{"type": "text", "text": "S"}]} | ONE, chat("P", "R", system="S")),
    ({"system": [{"text": "S"}], "prompt": USER, "completion": ANSWER}, chat("P", "R", system="S")),
    ({"prompt": [{"type": "text", "text": "P"}], "completion": {"type": "text", "text": "R"}}, ONE),
    (TWO["messages"], TWO),
    ({"prompt": [{"role": "system", "content": "S"}], "completion": [USER, ANSWER]}, chat("P", "R", system="S")),
    ({"prompt": [USER], "chosen": [USER, ANSWER]}, ONE),
    ({"messages": TWO["messages"][:3], "response": "S"}, TWO),
    ({"conversations": [USER], "chosen": {"from": "gpt", "value": "R"}, "rejected": "X"}, ONE),
    (ONE | {"solution": "X", "answer": "Y"}, ONE),
    ({"question": "P x y", "A": "x", "B": "y", "answer": "R"}, chat("P x y", "R")),
    ({"prompt": "P", "completion": "R", "label": [0, 1], "masked_text": "X", "privacy_mask": [{"start": 0}]}, ONE),
]


@pytest.mark.parametrize("row, conversation", SAME)
def test_schema(tokenizer, row, conversation):
    text = "<s>" + "".join(f"<{turn['role']}>{turn['content']}<end>\n" for turn in conversation["messages"])
    answers = [turn["content"] + "<end>" for turn in conversation["messages"] if turn["role"] == "assistant"]
    assert samples(tokenizer, [row]) == [{"row": 1, "text": text, "trained": answers}]


@pytest.mark.parametrize(
    "row, options, conversation",
    [
        ({"MR": "P", "ref": "R"}, {"prompt_field": "mr", "response_field": "ref"}, ONE),
        ({"problem": "P", "solution": "R", "answer": "1"}, {"response_field": "solution"}, ONE),
        ({"task": "P", "input": "I", "output": "R"}, {"prompt_field": "task"}, chat("P\n\nI", "R")),
        ({"b": "Q", "c": "P", "input": "I", "output": "R"}, {"prompt_field": ["c", "b"]}, chat("P\n\nQ", "R")),
        ({"dialogue": "P", "summary": "R"}, {"prompt_field": "dialogue", "response_field": "summary"}, ONE),
        ({"log": [USER, ANSWER]}, {"messages_field": "log"}, ONE),
        (
            {"q": "P", "A": "x", "B": "y", "correct": "B"},
            {"prompt_field": ["q", "A", "B"], "response_field": "correct"},
            chat("P\n\nx\n\ny", "B"),
        ),
    ],
)
def test_an_unclear_schema_names_its_fields_and_the_option_that_settles_it(tokenizer, row, options, conversation):
    if "input" not in row:  # With one, it is the prompt.
        with pytest.raises(DataError) as error:
            prepared(tokenizer, [row])
        assert all(name in str(error.value) for name in [*map(repr, row), *(f"--data.{name}" for name in options)])
    assert samples(tokenizer, [row], **options) == samples(tokenizer, [conversation])


@pytest.mark.parametrize(
    "material",
    [{"text": "M"}, {"choices": ["x", "y"]}, {"A": "x", "B": "y"}, {"option_1": "x"}, {"history": "has asthma"}],
)
def test_a_passage_or_choices_are_not_dropped_unasked(tokenizer, material):
    rows, names = [{"question": "P", "answer": "R"} | material], ["question", *material]
    with pytest.raises(DataError) as error:
        prepared(tokenizer, rows)
    assert f"--data.prompt_field '[{', '.join(names)}]'" in str(error.value)
    assert samples(tokenizer, rows, prompt_field=["question"]) == samples(tokenizer, [ONE])


def test_two_fields_that_could_end_a_conversation(tokenizer):
    rows = [{"messages": [USER], "answer": "R", "solution": "X"}]
    with pytest.raises(DataError, match=r"'answer', 'solution'.*--data.response_field"):
        prepared(tokenizer, rows)
    assert samples(tokenizer, rows, response_field="answer") == samples(tokenizer, [ONE])


def test_answers_labelled_false_are_skipped(tokenizer):
    rows = [
        {"prompt": "P", "completion": text, "label": label}
        for text, label in zip("XYR", (False, "False", True), strict=True)
    ]
    assert trained(tokenizer, rows) == ["R<end>"]
    with pytest.raises(DataError, match="the label is false"):
        prepared(tokenizer, rows[:2])


def test_values_written_as_json_are_counted(tokenizer):
    rows = [
        {"q": "P", "a": ["R"]},
        {"q": "P", "a": '["R"]'},
        {"q": "P", "input": {"x": 1}, "a": 4},
        chat("P", {"x": 1}),
    ]
    assert any(
        note.startswith("In 3 rows (rows 1, 3, 4), a list") for note in prepared(tokenizer, rows, allow_json=True).notes
    )


def test_a_missing_answer_is_skipped_like_a_null_one(tokenizer):
    lacking, whole = {"instruction": "P"}, {"instruction": "P", "output": "R"}
    skipped = describe(prepared(tokenizer, [lacking, whole, whole, lacking]))["skipped"]
    assert skipped == [{"row": row, "reason": "no answer to train on"} for row in (1, 4)]


def test_answers_that_a_marker_misses_are_counted_or_refused(tokenizer):
    rows = [{"text": text} for text in ("Q: a\nA: b\nQ: c\nA: d", "Q: a\nA: b", "Q: a\nA: b\nQ: c")]
    notes = " ".join(prepared(tokenizer, rows, response_marker="\nA:").notes)
    assert "(row 1), the response marker occurs more than once" in notes
    assert "(row 3), another prompt seems to follow" in notes
    with pytest.raises(DataError, match="4 of the 5 answers"):
        prepared(tokenizer, [{"text": "Q: a\nA: b\n" * 5}], response_marker="\nA:")


def test_text_beside_a_label_is_not_taken_for_plain_text(tokenizer):
    rows = [{"text": "Great", "label": "positive"}]
    assert trained(tokenizer, rows) == ["positive<end>"]
    with pytest.raises(DataError, match="'text', 'summary'"):
        prepared(tokenizer, [{"text": "Great", "summary": "Good"}])
    assert trained(tokenizer, rows, text_field="text") == ["Great</s>"]


def test_the_run_says_what_it_recognised(tokenizer):
    note = prepared(tokenizer, [{"id": 1, "Q": "P", "A": "R"}]).notes[1]
    assert "prompts in 'Q', answers in 'A'. Not used: 'id'" in note


def test_turns_that_are_only_context(tokenizer):
    weighted = chat("P", "R", "Q", "S")
    weighted["messages"][1]["weight"] = 0
    prompted = {"prompt": TWO["messages"][:3], "completion": TWO["messages"][3:]}
    flags = ({"train": False}, {"loss": False}, {"mask": True})
    flagged = [{"messages": [USER, ANSWER | flag, *TWO["messages"][2:]]} for flag in flags]
    for row in (weighted, prompted, *flagged):
        assert samples(tokenizer, [row]) == [samples(tokenizer, [TWO])[0] | {"trained": ["S<end>"]}]


def test_rows_that_teach_nothing_are_skipped_and_counted(tokenizer):
    empty = [{"prompt": "P", "completion": None}, chat(" ", "R"), chat("P"), {}]
    data = prepared(tokenizer, [ONE, *empty, ONE, ONE, ONE])
    assert [skipped["row"] for skipped in describe(data)["skipped"]] == [2, 3, 4, 5]
    assert "Skipped 2 rows (rows 2, 4): no answer to train on." in data.notes


@pytest.mark.parametrize(
    "turn, message",
    [
        ({"role": "narrator", "content": "x"}, "role 'narrator'"),
        (ANSWER | {"function_calls": "f(x=1)"}, "would be lost"),
        ("hello", "A turn should be an object"),
        ({"role": "user", "body": "x"}, "no `content`"),
        ({"role": "user", "content": [{"type": "image_url", "image_url": {}}]}, "not a text part"),
        (ANSWER | {"weight": 0.5}, "weight 0.5"),
        ({"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{x"}]}, "should be JSON"),
        ({"role": "assistant", "tool_calls": [{"arguments": {}}]}, "function's `name`"),
    ],
)
def test_a_malformed_turn(tokenizer, turn, message):
    with pytest.raises(DataError, match=f"row 2: .*{message}"):
        prepared(tokenizer, [ONE, {"messages": [USER, turn, ANSWER]}])


@pytest.mark.parametrize("marker", ["\nA:", "\\nA:"])
def test_a_response_marker(tokenizer, marker):
    rows = [{"text": "Q: a\nA: b\nQ: c\nA: d"}, {"text": "Q: e"}, {"text": "Q: f\nA: g"}]
    report = describe(prepared(tokenizer, rows, response_marker=marker))
    assert [sample["trained"] for sample in report["samples"]] == [[" d</s>"], [" g</s>"]]
    assert [skipped["row"] for skipped in report["skipped"]] == [2]
    with pytest.raises(OptionError, match="applies to `text` rows"):
        prepared(tokenizer, [ONE], response_marker=marker)


def test_a_prompt_style_does_not_apply_to_text(tokenizer):
    with pytest.raises(OptionError, match="used as they are"):
        prepared(tokenizer, [{"text": "Once"}], prompt_style="alpaca")


@pytest.mark.parametrize("text", ["Once", "<s>Once", "Once</s>", "<s>Once</s>"])
def test_text_has_one_bos_and_one_eos(tokenizer, text):
    assert samples(tokenizer, [{"text": text}]) == [{"row": 1, "text": "<s>Once</s>", "trained": ["Once</s>"]}]


@pytest.mark.parametrize(
    "options",
    [
        {"val_split_fraction": 1},
        {"path": []},
        {"val_path": "a.json", "val_split_fraction": 0},
        {"response_marker": "A:", "mask_prompt": False},
        {"text_field": "a", "prompt_field": "b"},
        {"prompt_style": "alpaca", "chat_template": "a.jinja"},
        {"template_kwargs": {"messages": []}},
        {"template_kwargs": {"x": object()}},
    ],
)
def test_options_that_make_no_sense(options):
    with pytest.raises(OptionError, match=f"--data.{next(iter(options))}"):
        DataOptions(**options)
