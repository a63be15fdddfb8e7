"""What enters a run's tokens from outside its rows and options stays as it was when the run began."""

import json
import shutil
from datetime import datetime, timedelta

import pytest

import litlora
from litlora.chat_format.template import ChatTemplate
from litlora.data import render
from tests import tiny
from tests.runs import job_of

DATED = "{{ strftime_now('%d %b') }}" + tiny.TEMPLATE


@pytest.fixture(scope="module")
def begun(small_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dated")
    (folder / "dated.jinja").write_text(DATED)
    options = small_run | {"train.max_steps": 2, "resume": True, "data.chat_template": folder / "dated.jinja"}
    litlora.finetune_lora(**options, **{"train.max_time": 1e-9}, out_dir=folder / "run")
    return options, folder / "run"


@pytest.fixture
def later(begun, tmp_path, monkeypatch):
    """The run's options and a copy of its folder, forty days on."""

    class Later(datetime):
        @classmethod
        def now(cls):
            return datetime.now() + timedelta(40)

    monkeypatch.setattr("litlora.data.prepare.datetime", Later)
    options, folder = begun
    options["data.chat_template"].write_text(DATED)
    return options, shutil.copytree(folder, tmp_path / "run")


def resumed_step(options, out_dir):
    with job_of(options, out_dir) as job:
        if job.early_outcome:
            raise job.early_outcome
        return job.state and job.state.step


def as_stored_by_0_2(folder, hours_off=0):
    for path in (folder / "logs/run.json", folder / "step-000001/resume/state.json"):
        record = json.loads(path.read_text())
        del record["identity"]["outside"]
        path.write_text(
            json.dumps(record | ({"started": record["started"] + 3600 * hours_off} if "started" in record else {}))
        )


@pytest.mark.slow
def test_a_run_resumes_on_another_day_and_a_new_one_gets_that_day(later):
    options, folder = later
    assert litlora.finetune_lora(**options, out_dir=folder).steps == 2
    with job_of(options | {"resume": False}, folder) as job:
        assert job.tokenizer.decode(job.train.tokens[:6]) == (datetime.now() + timedelta(40)).strftime("%d %b")


@pytest.mark.parametrize("hours_off", [0, 24, -24])
def test_a_run_of_0_2_gets_its_date_from_when_it_started(later, hours_off):
    as_stored_by_0_2(later[1], hours_off)
    assert resumed_step(*later) == 1


@pytest.mark.parametrize("new_text", ["Changed" + DATED, None])
def test_the_template_file_may_change_or_go(later, new_text):
    path = later[0]["data.chat_template"]
    path.write_text(new_text) if new_text else path.unlink()
    assert resumed_step(*later) == 1


def test_another_template_that_the_user_names_is_refused(later, tmp_path):
    options, folder = later
    (other := tmp_path / "other.jinja").write_text(tiny.TEMPLATE)
    with pytest.raises(litlora.OptionError, match=r"data\.chat_template was"):
        resumed_step(options | {"data.chat_template": other}, folder)


def test_only_the_real_difference_is_named(later):
    with pytest.raises(litlora.OptionError, match=r"because optimizer\.lr was 0\.01 and is 0\.5\. "):
        resumed_step(later[0] | {"optimizer.lr": 0.5}, later[1])


def test_a_run_of_0_2_whose_rows_now_give_other_tokens_is_refused_with_the_way_on(later):
    options, folder = later
    as_stored_by_0_2(folder)
    path = folder / "step-000001/resume/state.json"
    path.write_text(path.read_text().replace("(digest ", "(digest 0"))
    with pytest.raises(litlora.OptionError, match=r"finish it with litlora 0\.2\.0, or .* --initial_adapter"):
        resumed_step(options, folder)


def test_a_random_choice_depends_on_the_conversation_alone():
    template = ChatTemplate("{{ range(1000) | random }}", {})

    def choices():
        return [template.render([{"content": text}], None, add_generation_prompt=False) for text in "abc"]

    assert choices() == choices() and len(set(choices())) == 3


def test_a_rank_that_can_not_see_out_dir_takes_the_date_from_rank_0(later, tmp_path, monkeypatch):
    options, folder = later
    with job_of(options, folder) as first:
        for name, value in {
            "TORCHELASTIC_RUN_ID": "a",
            "WORLD_SIZE": "2",
            "GROUP_WORLD_SIZE": "2",
            "RANK": "1",
        }.items():
            monkeypatch.setenv(name, value)
        with job_of(options, tmp_path / "unseen") as other:
            assert other.identity.differences(first.identity)
            assert not other.prepare_again(first.identity.outside).identity.differences(first.identity)


@pytest.mark.slow
def test_a_run_of_0_3_keeps_its_reasoning_effort(small_run, tmp_path, monkeypatch):
    (tmp_path / "effort.jinja").write_text("{{ reasoning_effort or 'none' }}" + tiny.TEMPLATE)
    rows = [{"prompt": f"Is {number} odd?", "completion": "<think>So</think>Yes"} for number in range(2)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = small_run | {"data.path": tmp_path / "rows.jsonl", "data.chat_template": tmp_path / "effort.jinja"}
    options |= {"train.max_steps": 2, "resume": True, "eval.samples": 0}
    with monkeypatch.context() as earlier:
        earlier.delitem(render._THINKING_SWITCHES, "reasoning_effort")
        litlora.finetune_lora(**options, **{"train.max_time": 1e-9}, out_dir=tmp_path / "run")
    assert resumed_step(options, tmp_path / "run") == 1
    with job_of(options, tmp_path / "new") as job:
        assert job.tokenizer.decode(job.train.tokens[:4]) == "high"
