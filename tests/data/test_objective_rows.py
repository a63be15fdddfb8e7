"""Pairs, labelled answers and prompts, in each form that is read."""

import json

import pytest

import litlora


def turn(role, text):
    return {"role": role, "content": text}


ASKED, GOOD, BAD = turn("user", "Sky?"), turn("assistant", "Blue"), turn("assistant", "Red")
PROMPT = "<|start|>user\nSky?<|end|><|start|>assistant\n"
PAIRS = {
    "TRL": {"prompt": "Sky?", "chosen": "Blue", "rejected": "Red"},
    "other case": {"Prompt": "Sky?", "Chosen": "Blue", "REJECTED": "Red"},
    "with a label": {"prompt": "Sky?", "chosen": "Blue", "rejected": "Red", "label": 1},
    "conversational": {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
    "implicit prompt": {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
    "as JSON text": {"chosen": json.dumps([ASKED, GOOD]), "rejected": json.dumps([ASKED, BAD])},
    "UltraFeedback": {"prompt": "Sky?", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD], "messages": [ASKED, GOOD]},
    "Alpaca": {"instruction": "Sky?", "input": "", "output": "Grey", "chosen": "Blue", "rejected": "Red"},
    "ShareGPT": {
        "conversations": [{"from": "human", "value": "Sky?"}],
        "chosen": {"from": "gpt", "value": "Blue"},
        "rejected": {"from": "gpt", "value": "Red"},
    },
    "ms-swift": {"messages": [ASKED, GOOD], "rejected_response": "Red"},
    "ms-swift, whole": {"messages": [ASKED, GOOD], "rejected_messages": [ASKED, BAD]},
    "ms-swift, flat": {"query": "Sky?", "response": "Blue", "rejected_response": "Red"},
    "OpenAI": {"input": {"messages": [ASKED]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    "Anthropic": {"chosen": "\n\nHuman: Sky?\n\nAssistant: Blue", "rejected": "\n\nHuman: Sky?\n\nAssistant: Red"},
    "Anthropic, split": {"prompt": "\n\nHuman: Sky?\n\nAssistant:", "chosen": " Blue", "rejected": " Red"},
    "Gemini": {
        "contents": [{"role": "user", "parts": [{"text": "Sky?"}]}],
        "completions": [
            {"score": score, "completion": {"role": "model", "parts": [{"text": text}]}}
            for score, text in enumerate(("Red", "Blue"))
        ],
    },
    "ERNIE": {"src": ["Sky?"], "tgt": [], "response": [["Red"], ["Blue"]], "sort": [0, 1]},
}
PROMPTS = {
    "alone": ({"prompt": "Sky?"}, "Sky?", ""),
    "GSM8K": ({"question": "Sky?", "answer": "Blue"}, "Sky?", "Blue"),
    "MATH": ({"problem": "Sky?", "solution": "So it is blue", "answer": "Blue"}, "Sky?", "Blue"),
    "beside its source": ({"question": "The sky?", "prompt": [ASKED], "answer": 4, "input": "x"}, [ASKED], "4"),
    "verl": ({"prompt": [ASKED], "reward_model": {"ground_truth": "Blue"}}, [ASKED], "Blue"),
    "made from another field": ({"Question": "Sky", "Prompt": "Sky?", "answer": ["Blue"]}, "Sky?", "Blue"),
    "beside the whole text": ({"input": "Sky?", "output": "Blue", "text": "In: Sky? Out: Blue"}, "Sky?", "Blue"),
    "UltraChat": ({"prompt": "Sky", "messages": [ASKED, GOOD]}, [ASKED], "Blue"),
    "a pair": (PAIRS["implicit prompt"] | {"source": "web"}, [ASKED], "Blue"),
    "transcripts": (PAIRS["Anthropic"], [ASKED], "Blue"),
    "answered": ({"messages": [ASKED, GOOD]}, [ASKED], "Blue"),
    "unanswered": ({"messages": [ASKED], "label": 0}, [ASKED], "0"),
}


@pytest.fixture
def read(tied_llama):
    from litlora.commands.inputs import open_model, read_data
    from litlora.data.inspect import describe
    from litlora.options.parser import parse_options

    def read(objective, data, **options):
        parsed, rows = parse_options(tied_llama, None, {"objective": objective, "data.path": data, **options})
        prepared = read_data(parsed, open_model(parsed), rows)
        return describe(prepared) | {"prepared": prepared}

    return read


def trained(report):
    return [[text.removesuffix("<|end|>") for text in sample["trained"]] for sample in report["samples"]]


@pytest.mark.parametrize("form", PAIRS)
def test_every_form_of_pair_gives_both_answers(form, read):
    report = read("dpo", [PAIRS[form]])
    assert [sample["text"] for sample in report["samples"]] == [f"{PROMPT}{text}<|end|>" for text in ("Blue", "Red")]
    assert trained(report) == [["Blue"], ["Red"]]
    assert [sample["answer"] for sample in report["samples"]] == ["chosen", "rejected"]
    assert "give --objective dpo" in " ".join(" ".join(read("sft", [PAIRS[form]])["notes"]).split())


def test_fields_can_be_named(read):
    row = {"prompt": "Sky?", "answers": {"a": "Blue", "b": "Red"}}
    named = {"data.response_field": "answers.a", "data.rejected_field": "answers.b"}
    assert trained(read("dpo", [row], **named)) == [["Blue"], ["Red"]]
    row = {"good": "Q: Sky?\nA: Blue", "rejected": "Q: Sky?\nA: Red"}
    assert trained(read("dpo", [row], **{"data.text_field": "good", "data.response_marker": "A: "})) == [
        ["Blue"],
        ["Red"],
    ]


def test_only_the_answers_that_differ_are_judged(read):
    earlier = [turn("user", "Hi"), turn("assistant", "Hello"), ASKED]
    assert trained(read("dpo", [{"chosen": [*earlier, GOOD], "rejected": [*earlier, BAD]}])) == [["Blue"], ["Red"]]
    assert trained(read("kto", [{"messages": [*earlier, BAD], "kto_tag": False}])) == [["Red"]]


def test_a_pair_is_cut_or_skipped_as_a_whole(read):
    rows = [PAIRS["TRL"] | changes for changes in ({}, {}, {}, {}, {"rejected": "Red" * 20})]
    rows += [PAIRS["TRL"] | changes for changes in ({"rejected": "Blue"}, {"rejected": " "}, {"prompt": "Sky?" * 9})]
    rows += [{"prompt": "Sky?", "chosen": "Blue" * 9, "rejected": "Blue" * 10}]
    rows += [{"chosen": [ASKED, GOOD], "rejected": [turn("user", "Sea?"), BAD]}]
    report = read("dpo", rows, **{"train.max_seq_length": 32})
    assert [sample["row"] for sample in report["samples"]] == [1, 1, 2, 2, 3, 3, 4, 4, 5, 5]
    reasons = ("identical", "is empty", "no room", "identical up to", "same prompt")
    assert all(reason in skipped["reason"] for reason, skipped in zip(reasons, report["skipped"], strict=True))


def test_kto_reads_labels_and_pairs(read, tmp_path):
    (file := tmp_path / "rows.csv").write_text("prompt,completion,Label\nSky?,Blue,TRUE\nSky?,Red,0\nSea?,Red,-1\n")
    assert read("kto", file)["prepared"].train.values.tolist() == [1, 0, 0]
    assert read("kto", [PAIRS["TRL"] | {"label": 0}])["prepared"].train.values.tolist() == [1, 0]
    with pytest.raises(litlora.DataError, match=r"rows.csv, line 2: .* use --objective kto"):
        read("dpo", file)
    for label, message in ((3, "'label' is 3"), (None, "the label is empty")):
        with pytest.raises(litlora.DataError, match=message):
            read("kto", [{"prompt": "Sky?", "completion": "Blue", "label": label}])


@pytest.mark.parametrize("form", PROMPTS)
def test_every_form_of_prompt_is_asked_alike(form, read):
    row, prompt, expected = PROMPTS[form]
    report = read("grpo", [row])
    assert report["samples"] == [{"row": 1, "text": PROMPT, "trained": [], "expected": expected}]
    assert report["prepared"].stats[0].for_rewards == {1: (prompt, expected, row)}


def test_an_answer_goes_on_from_the_prompts_last_turn(read):
    begun = [ASKED, turn("assistant", "Well.\n<think>")]
    assert read("grpo", [{"prompt": begun}])["samples"][0]["text"] == f"{PROMPT}Well.\n<think>"


def test_no_part_of_a_prompt_is_dropped_unasked(read):
    with pytest.raises(litlora.DataError, match=r"fields are 'prompt', 'question', and .*--data.prompt_field"):
        read("grpo", [{"prompt": "Solve this:", "question": "2 + 2", "answer": 4}])


def test_texts_without_a_prompt_share_their_beginning(read):
    assert trained(read("dpo", [{"chosen": "It is black.", "rejected": "It is blue."}])) == [[" black."], [" blue."]]


@pytest.mark.parametrize(
    ("objective", "row", "reason"),
    [
        ("dpo", PAIRS["Alpaca"] | {"chosen": ""}, "no answer"),
        ("dpo", {"prompt": "Sky?", "chosen": "Blue"}, "rejected answer is empty"),
        ("dpo", {"prompt": "Sky?", "response": "Blue", "rejected": False}, "rejected answer is empty"),
        ("dpo", {"chosen": "Sky: blue", "rejected": "Sea: red"}, "same prompt"),
        ("kto", {"messages": [ASKED, GOOD, ASKED, turn("assistant", "")], "label": False}, "labelled answer is empty"),
    ],
)
def test_no_other_text_takes_a_missing_answers_place(objective, row, reason, read):
    (skipped,) = read(objective, [PAIRS["TRL"], row])["skipped"]
    assert reason in skipped["reason"]


def test_prompts_may_be_plain_text_or_one_column(read, tmp_path):
    report = read("grpo", [{"text": "Q: Sky?\nA: Blue"}], **{"data.response_marker": "A: "})
    assert report["samples"][0]["text"] == "Q: Sky?\nA:"
    assert report["prepared"].stats[0].for_rewards[1].expected == "Blue"
    (file := tmp_path / "rows.csv").write_bytes(b"\xef\xbb\xbfPrompt\r\nSky?\r\n")
    assert read("grpo", file)["samples"][0]["text"] == PROMPT
