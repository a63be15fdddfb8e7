import json

import pytest

from litlora.data.survey import describe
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
    ({"messages": json.dumps([USER, ANSWER])}, ONE),
    ({"conversations": [{"from": "Human", "value": "P"}, {"from": "gpt", "value": "R", "weight": None}]}, ONE),
    ({"messages": [{"role": "developer", "content": "S"}, USER, ANSWER]}, chat("P", "R", system="S")),
    (chat([{"type": "text", "text": "P"}, {"type": "text", "text": "Q"}], ["R"]), chat("PQ", "R")),
]


@pytest.mark.parametrize("row, conversation", SAME)
def test_layout(tokenizer, row, conversation):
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
    ],
)
def test_an_unclear_layout_names_its_fields_and_the_option_that_settles_it(tokenizer, row, options, conversation):
    if "input" not in row:  # With one, it is the prompt.
        with pytest.raises(DataError) as error:
            prepared(tokenizer, [row])
        assert all(name in str(error.value) for name in [*map(repr, row), *(f"--data.{name}" for name in options)])
    assert samples(tokenizer, [row], **options) == samples(tokenizer, [conversation])


def test_text_beside_a_label_is_not_taken_for_plain_text(tokenizer):
    rows = [{"text": "Great", "label": "positive"}]
    with pytest.raises(DataError, match="'text', 'label'"):
        prepared(tokenizer, rows)
    assert trained(tokenizer, rows, text_field="text") == ["Great</s>"]


def test_the_run_says_what_it_recognised(tokenizer):
    note = prepared(tokenizer, [{"id": 1, "Q": "P", "A": "R"}]).notes[0]
    assert "prompts in 'Q', answers in 'A'. Not used: 'id'" in note


def test_turns_that_are_only_context(tokenizer):
    weighted = chat("P", "R", "Q", "S")
    weighted["messages"][1]["weight"] = 0
    prompted = {"prompt": TWO["messages"][:3], "completion": TWO["messages"][3:]}
    for row in (weighted, prompted):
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
