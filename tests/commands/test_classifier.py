import csv
import json
import shutil

import pytest
import torch
import yaml

import litlora
from litlora.cli import main
from litlora.export.publish import files_to_send
from litlora.inference.classify import LabelSet, class_metrics
from litlora.inference.prompts import encode, read_prompt_file
from litlora.inference.source import ModelSource
from litlora.options.data import DataOptions
from tests import oracles
from tests.data.stand_ins import prepared, shared, write_tokenizer
from tests.data.test_real_templates import MODELS

EXACT = {"accelerator": "cpu", "precision": "32-true"}
LABELS = ["no", "none", "yes"]  # One is a prefix of another, and all have several tokens.
TABLE = "id,text,label\n" + "".join(f"{n},{'abc'[n % 3] * 3} {n},{LABELS[n % 3]}\n" for n in range(30))
ASKED = "<|start|>system\nSort<|end|><|start|>user\nIs {}?<|end|><|start|>assistant\n"


def train(model, folder, **data):
    (folder / "rows.csv").write_text(TABLE)
    data = {"path": folder / "rows.csv", "val_split_fraction": 0.3} | data
    return litlora.finetune_lora(
        model,
        data=data,
        train={"max_steps": 2},
        eval={"samples": 0},
        out_dir=folder / "run",
        **EXACT,
        **{"optimizer.lr": 0.01},
    )


@pytest.fixture(scope="module")
def run(tied_llama, tmp_path_factory):
    return train(tied_llama, tmp_path_factory.mktemp("classifier"), system_prompt="Sort", prompt_template="Is {text}?")


def test_the_figures_of_a_worked_example():
    found = class_metrics(list("aaaabbd"), list("aaabbaa"), list("abc"))
    assert found["labels"] == list("abcd")
    assert found["confusion_matrix"] == [[3, 1, 0, 0], [1, 1, 0, 0], [0, 0, 0, 0], [1, 0, 0, 0]]
    assert found["classes"]["a"] == pytest.approx({"precision": 3 / 5, "recall": 3 / 4, "f1": 2 / 3, "support": 4})
    assert (found["accuracy"], found["macro_f1"]) == pytest.approx((4 / 7, (2 / 3 + 1 / 2 + 0) / 3))


@pytest.mark.slow
@torch.no_grad()
def test_probabilities_are_pefts_with_the_end_of_the_turn(run, tied_llama, capsys):
    model, oracle = litlora.load(run.out_dir, **EXACT), oracles.peft_model(tied_llama, run.adapter_dir)
    prompt, sums = model.tokenizer.encode(ASKED.format("{x} b")), []
    for label in LABELS:
        answer = torch.tensor(model.tokenizer.encode(label + "<|end|>"))
        logits = oracle(torch.tensor([prompt + answer.tolist()])).logits[0, len(prompt) - 1 : -1]
        sums.append(logits.log_softmax(1).gather(1, answer[:, None]).sum())
    wanted = torch.stack(sums).log_softmax(0)
    (record,) = litlora.generate(run.out_dir, prompt="{x} b", classify=True, **EXACT)
    for found in (record, *model.classify(["{x} b"])):
        assert torch.tensor(list(found["probabilities"].values())).log() == pytest.approx(wanted, abs=1e-3)
    assert capsys.readouterr().out.strip() == f"{LABELS[wanted.argmax()]} ({wanted.max().exp():.1%})"


def test_a_prompt_is_computed_once_for_all_labels(tied_llama, monkeypatch):
    monkeypatch.setattr("litlora.inference.classify.FORWARD_TOKENS", 100)
    model, sizes = litlora.load(tied_llama, **EXACT), []
    model.model.decoder.register_forward_pre_hook(lambda _, given: sizes.append(len(given[0].tokens)))
    model.classify(["a" * 200, "b" * 200], list("0123456789"))
    assert sizes == [len(model.tokenizer.encode_prompt("a" * 200)) + 10] * 2


@pytest.mark.parametrize("name", ["space", "qwen3", "qwen3_5_think", "mistral_7b_v0_3", "gptoss", "llama3_1", "gemma3"])
def test_labels_are_scored_on_the_tokens_that_are_trained(name, tied_llama, tmp_path, monkeypatch):
    if name == "space":  # It joins the prompt's last space to some labels, and not to others.
        template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
        tokenizer = write_tokenizer(tmp_path, template + "{{ 'assistant: ' * add_generation_prompt }}")
    else:
        model, template = MODELS[name], shared(f"templates/{name}.jinja").read_text(encoding="utf-8")
        tokenizer = write_tokenizer(tmp_path, template, model.bos, model.eos, model.special.split())
    monkeypatch.setattr(ModelSource, "require_token", lambda *_: None)  # This tokenizer is not the model's.
    labels = LabelSet.of(ModelSource.open(tied_llama), ["the", "~"], tokenizer)
    examples = prepared(tokenizer, [{"text": "Hi", "label": label} for label in labels.labels]).train
    for index, answer in enumerate(labels.answers):
        span = examples.span(index)
        trained = examples.tokens[span][: examples.trained[span].nonzero()[0][-1] + 1].tolist()
        assert labels.stem(tokenizer.encode_prompt("Hi")) + answer == trained
    assert labels.dropped or name != "space"


@pytest.mark.slow
def test_every_way_of_asking_uses_the_runs_prompt(run, tied_llama, tmp_path):
    further = litlora.inspect_data(tied_llama, initial_adapter=run.adapter_dir, data=[{"text": "b", "label": "no"}])
    assert further["samples"][0]["text"].startswith(ASKED.format("b"))
    merged = litlora.merge_lora(run.out_dir, out_dir=tmp_path / "merged", check=False).out_dir
    for source in map(ModelSource.open, (run.out_dir, merged)):
        assert source.reading.labels == LABELS
        for prompt in ("b", [{"role": "user", "content": "b"}]):
            assert source.tokenizer.decode(encode(source, prompt).tokens) == ASKED.format("b")
    uploaded = yaml.safe_load(files_to_send(run.adapter_dir, None)["hyperparameters.yaml"])["data"]
    assert uploaded.items() >= {"system_prompt": "Sort", "prompt_template": "Is {text}?", "labels": LABELS}.items()


def test_a_template_of_several_fields_takes_a_json_object(tied_llama):
    source = ModelSource.open(tied_llama)
    source.recipe["data"] = {"prompt_template": "{a}-{b}"}
    assert "user\n{b}-2<" in source.tokenizer.decode(encode(source, '{"a": "{b}", "b": 2}').tokens)
    with pytest.raises(litlora.OptionError, match="made of the fields"):
        encode(source, "text")


@pytest.mark.slow
def test_evaluate_takes_the_held_out_rows_and_knows_the_others(run, capsys):
    report = litlora.evaluate(run.out_dir, max_new_tokens=1, **EXACT)
    assert "Confusion matrix" in capsys.readouterr().out
    assert (report["rows"], report["trained_on"]) == (9, [])
    assert report["tuned"]["loss"] == pytest.approx(run.val_loss, rel=1e-5)
    path, answers = run.out_dir.with_name("rows.csv"), report["tuned"]["answers"]
    records = litlora.generate(run.out_dir, prompt_file=path, classify=True, **EXACT)
    for answer in answers:
        record = records[answer["row"] - 1]
        assert (answer["label"], answer["prediction"]) == (LABELS[(answer["row"] - 1) % 3], record["answer"])
        assert answer["confidence"] == pytest.approx(record["confidence"], rel=1e-4)
    assert report["tuned"]["accuracy"] == sum(each["label"] == each["prediction"] for each in answers) / 9

    whole = litlora.evaluate(run.out_dir, data=path, exact_match=False, **EXACT)
    assert set(whole["trained_on"]) == set(range(1, 31)) - {answer["row"] for answer in answers}
    assert "21 of the 30 rows" in capsys.readouterr().err
    rows = [{"text": "x", "label": "YES"}, {"text": "y", "label": "No"}, {"text": "z", "label": "maybe"}]
    other = litlora.evaluate(run.out_dir, data=rows, max_new_tokens=1, compare=False, **EXACT)["tuned"]
    assert [figures["support"] for figures in other["classes"].values()] == [1, 0, 1, 1]


@pytest.mark.slow
def test_held_out_rows_that_can_not_be_told_are_refused(tied_llama, tmp_path, capsys):
    done, path = train(tied_llama, tmp_path, prompt_style="plain", mask_prompt=False), tmp_path / "rows.csv"
    assert len(litlora.evaluate(done.out_dir, limit=2, max_new_tokens=1, **EXACT)["tuned"]["answers"]) == 2
    path.write_text(TABLE + "30,new,yes\n")
    with pytest.raises(litlora.DataError, match="has changed"):
        litlora.evaluate(done.out_dir)
    capsys.readouterr()
    assert len(litlora.evaluate(done.out_dir, data=path, exact_match=False, **EXACT)["trained_on"]) == 21
    assert "Prompts use litlora's plain chat template" in capsys.readouterr().err
    path.unlink()
    with pytest.raises(litlora.DataError, match="has moved"):
        litlora.evaluate(done.out_dir)
    with pytest.raises(litlora.OptionError, match="not in a run's folder"):
        litlora.evaluate(shutil.copytree(done.adapter_dir, tmp_path / "copy"))
    with pytest.raises(litlora.OptionError, match="held out no rows"):
        litlora.evaluate(train(tied_llama, tmp_path, val_split_fraction=0).adapter_dir)


def test_predictions_keep_the_columns_and_places_and_stay_text(run, tmp_path, capsys):
    (path := tmp_path / "in.csv").write_text(
        ";Text;Prediction;=id\n0;=1+1;-1;007\n;;;\n2;;x;@A\n3;é, b;y;9\n\n", "utf-8"
    )
    flags = ["generate", str(run.out_dir), "--prompt_file", str(path), "--classify", "--json", "--output"]
    assert main([*flags, str(tmp_path / "out.csv")]) == 0
    out, err = capsys.readouterr()
    first, empty, last = map(json.loads, out.splitlines())
    assert empty["answer"] is None and "in 2 rows" in err
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file)) == [
            ["", "Text", "Prediction", "'=id", "prediction_2", "confidence_2"],
            ["0", "'=1+1", "-1", "007", first["answer"], f"{first['confidence']:.4f}"],
            [""] * 6,
            ["2", "", "x", "'@A", "", ""],
            ["3", "é, b", "y", "9", last["answer"], f"{last['confidence']:.4f}"],
        ]
    (tmp_path / "link.csv").symlink_to(path)
    for more, message in (
        (["link.csv", "--overwrite"], "is the input"),
        (["out.csv"], "exists"),
        (["a/b.csv"], "write"),
    ):
        assert main([*flags, str(tmp_path / more[0]), *more[1:]]) == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classify": True}, "No set of labels"),
        ({"labels": ["a"]}, "2 to 200"),
        ({"labels": ["a", "b"], "temperature": 1}, "remove temperature"),
        ({"labels": ["a", "b" * 200], "prompt": "c" * 60}, "no room for the longest label"),
        ({"output": "a.csv"}, "prompt_file"),
    ],
)
def test_bad_input_is_refused_before_any_weights_load(options, message, tied_llama, monkeypatch):
    monkeypatch.setattr("litlora.commands.generate.loaded", None)
    with pytest.raises(litlora.InputError, match=message):
        litlora.generate(tied_llama, **{"prompt": "a"} | options)


def test_a_classifier_reads_the_text_or_stops(tmp_path):
    path, options = tmp_path / "new.csv", DataOptions(labels=LABELS)
    path.write_text("id,text,target\n1,Hi,0\n")
    assert [each.prompt[0]["content"] for each in read_prompt_file(path, options)] == ["Hi"]
    path.write_text("user,text\nann,Hi\n")
    with pytest.raises(litlora.DataError, match=r"line 2: .* classify \['user'\] or \['text'\]"):
        list(read_prompt_file(path, options))


@pytest.mark.parametrize(
    ("answers", "labels"),
    [(["YES"] * 4, LABELS), (["no", "maybe"] * 2, ["maybe", *LABELS]), (["a", "b"] * 2, ["a", "b"])],
)
def test_a_classifier_that_trains_on_keeps_its_labels(answers, labels, run, tied_llama):
    rows = [{"text": f"Item {number}", "label": answer} for number, answer in enumerate(answers)]
    assert litlora.inspect_data(tied_llama, initial_adapter=run.adapter_dir, data=rows)["labels"] == labels


@pytest.mark.slow
def test_rows_that_the_initial_adapter_trained_on_are_known(run, tied_llama, tmp_path):
    path, quick = run.out_dir.with_name("rows.csv"), {"exact_match": False, "compare": False} | EXACT
    earlier = set(litlora.evaluate(run.out_dir, data=path, **quick)["trained_on"])
    data = {"path": path, "val_split_fraction": 0.5, "seed": 1}
    options = {"data": data, "initial_adapter": run.out_dir, "train.max_steps": 1, "eval.samples": 0}
    held_out = set(litlora.inspect_data(tied_llama, **options)["held_out"])
    litlora.finetune_lora(tied_llama, out_dir=tmp_path, **options, **EXACT)
    assert set(litlora.evaluate(tmp_path, **quick)["trained_on"]) == held_out & earlier != set()


@pytest.mark.slow
def test_a_weighted_run_resumes_in_the_middle_of_an_epoch(small_run, val_file, tmp_path):
    options = small_run | {"data.path": [small_run["data.path"], val_file], "data.weights": [0.5, 1.5]}
    options |= {"train.epochs": 2.2, "eval.samples": 0, "eval.interval": 99}
    whole = litlora.finetune_lora(**options, out_dir=tmp_path / "whole")
    options["out_dir"] = tmp_path / "parts"
    litlora.finetune_lora(**options, callbacks=[lambda event: event.step == 4 and event.stop()])
    with pytest.raises(litlora.OptionError, match="weights was"):
        litlora.finetune_lora(**options | {"data.weights": [1, 1]}, resume=True)
    assert litlora.finetune_lora(**options, resume=True).train_loss == whole.train_loss
