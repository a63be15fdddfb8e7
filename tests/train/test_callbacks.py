import asyncio
import csv
import json

import pytest

import litlora
from litlora import OptionError, TrainingError
from tests import tiny
from tests.runs import assert_same_training

RANKS = [1, pytest.param(2, marks=pytest.mark.slow)]


@pytest.fixture
def options(small_run, tmp_path):
    return small_run | {"out_dir": tmp_path / "run", "eval.samples": 0, "eval.interval": 2}


@pytest.fixture(scope="module")
def plain(small_run, tmp_path_factory):
    settings = {"out_dir": tmp_path_factory.mktemp("plain"), "eval.samples": 0, "eval.interval": 2}
    return litlora.finetune_lora(**small_run | settings)


@pytest.mark.parametrize("devices", RANKS)
def test_closures_see_each_step_and_validation_once_and_change_nothing(options, plain, devices):
    events, scored = [], []

    def lengths(expected, answers, prompts):
        scored.append((prompts, expected, answers))
        return {"count": len(answers), "loss": 7}

    sharded = {"devices": 2, "wrap_policy": "block"} if devices > 1 else {}
    result = litlora.finetune_lora(**options, **sharded, callbacks=[lambda e: events.append(e)], metrics=[lengths])

    assert_same_training(result, plain)
    order = [(event.kind[0], event.step, event.steps) for event in events]
    assert order == [("v", 0, 3), ("s", 1, 3), ("s", 2, 3), ("v", 2, 3), ("s", 3, 3), ("v", 3, 3)]
    assert [event.loss for event in events if event.kind == "step"] == result.train_loss
    assert events[-1].loss == result.val_loss
    assert result.validations[-1].metrics == {"lengths_count": 5, "lengths_loss": 7}
    assert json.loads((result.out_dir / "summary.json").read_text())["validations"][0]["metrics"]["lengths_count"] == 5
    with next(result.out_dir.rglob("metrics.csv")).open() as file:
        assert list(csv.DictReader(file))[-1]["val_metric_lengths_count"] == "5.0"
    assert len(scored) == 3


@pytest.mark.slow
def test_metrics_get_the_answers_that_the_adapter_gives(tied_llama, overfitted, tmp_path):
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in tiny.FACTS.items()]
    seen = {}

    def exact(expected, answers, prompts):
        seen.update(expected=expected, prompts=prompts)
        return sum(map(str.__eq__, expected, answers)) / len(answers)

    settings = {"data": {"path": rows, "val_path": rows}, "train.max_steps": 1, "optimizer.lr": 0, "eval.samples": 0}
    settings |= {"out_dir": tmp_path, "precision": "32-true", "accelerator": "cpu", "metrics": {"em": exact}}
    tuned = litlora.finetune_lora(tied_llama, initial_adapter=overfitted.adapter_dir, **settings)
    assert [found.metrics for found in tuned.validations] == [{"em": 1}] * 2
    assert seen["expected"] == list(tiny.FACTS.values())
    assert all(question in prompt for question, prompt in zip(tiny.FACTS, seen["prompts"], strict=True))
    assert litlora.finetune_lora(tied_llama, **settings).validations[-1].metrics == {"em": 0}


@pytest.mark.parametrize("devices", RANKS)
def test_a_stopped_run_has_an_adapter_and_resumes(options, plain, devices):
    stopped = litlora.finetune_lora(**options, devices=devices, callbacks=[lambda e: e.step == 1 and e.stop()])
    assert (stopped.ending, stopped.steps, stopped.train_loss) == ("callback", 1, pytest.approx(plain.train_loss[:1]))
    assert (stopped.adapter_dir / "adapter_model.safetensors").exists()
    resumed = litlora.finetune_lora(**options, resume=True)
    assert resumed.train_loss == pytest.approx(plain.train_loss, rel=2e-6)


@pytest.mark.parametrize("devices", RANKS)
def test_a_function_that_raises_ends_the_run_after_saving(options, plain, devices):
    def fragile(event):
        return 1 / (2 - event.step)

    with pytest.raises(TrainingError, match=r"callback fragile failed with ZeroDivisionError.*step-0*2") as caught:
        litlora.finetune_lora(**options, devices=devices, callbacks=[fragile])
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert_same_training(litlora.finetune_lora(**options, resume=True), plain)


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"callbacks": [object()]}, OptionError, "list of functions that take an event"),
        ({"callbacks": [lambda args, state, control: 0]}, OptionError, "list of functions that take an event"),
        ({"callbacks": [asyncio.sleep]}, OptionError, "is async"),
        ({"callbacks": None, "metrics": [len]}, OptionError, "list of functions that take the expected"),
        ({"metrics": ["accuracy"]}, OptionError, "list of functions that take the expected"),
        ({"metrics": [lambda expected, answers: 0]}, OptionError, "needs a name"),
        ({"metrics": [max], "data.val_path": None, "data.val_split_fraction": 0}, OptionError, "there are none"),
        ({"metrics": [max], "data.val_path": [{"text": "a b c"}]}, OptionError, "plain text"),
        ({"metrics": {"same": lambda a, b: a == b}}, TrainingError, "two lists of texts and must return a number"),
        ({"callbacks": [litlora.Event.stop]}, TrainingError, "before its first step"),
    ],
)
def test_what_can_not_work_is_explained(options, given, error, message):
    with pytest.raises(error, match=message):
        litlora.finetune_lora(**options | given)
