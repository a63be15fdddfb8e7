"""Reward functions: the built-in ones, how a user's are called, and when their code may run."""

import functools
import http.server
import json
import math
import threading

import numpy as np
import pytest

import litlora
from litlora import cli
from litlora.data.objective_rows import RewardRow
from litlora.data.stats import DataStats
from litlora.objectives.rewards import exact_match, final_number, valid_json
from litlora.options.parser import parse_options
from litlora.train.rewards import RewardFailed, Rewards, ToReward
from tests.objectives.cases import SAMPLING, options_of, prompts

TURNS = [{"role": "user", "content": "2 + 2?"}]
ROWS = {3: RewardRow("1 + 1?", "2", {"prompt": "1 + 1?", "answer": 2}), 8: RewardRow(TURNS, "4", {"prompt": TURNS})}


@pytest.mark.parametrize(
    ("reward", "answer", "expected", "is_right"),
    [
        (exact_match, "<think>Or no?</think>\n Yes ", "Yes", True),
        (exact_match, "Yes.", "Yes", False),
        (final_number, r"3 of them cost \boxed{1,200.50}.", "First 3 * 4.\n#### 1200.5", True),
        (final_number, "It is 9-2", "2", True),
        (final_number, "It is -2", "2", False),
        (final_number, "Sizes 1,2", "2", True),
        (final_number, "About .5", "0.5", True),
        (final_number, r"So -\frac{3}{2}", "-3/2", True),
        (final_number, "1/2", r"\frac{3}{2}", False),
        (final_number, "0.00001", "1e-05", True),
        (final_number, "<think>It is 4.</think>Who knows", "4", False),
        (final_number, "1/0", "0", False),
        (final_number, "I can't say", "0", False),
        (valid_json, '```json\n{"a": [1]}\n```', "", True),
        (valid_json, '{"a": NaN}', "", False),
        (valid_json, "7", "", False),
        (valid_json, "[" * 5000, "", False),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)[:20]),
)
def test_built_in_rewards(reward, answer, expected, is_right):
    assert reward(answer, expected) is is_right


def rewarded(*functions, **settings):
    rewards = Rewards(parse_options("any", None, {"objective": {"rewards": functions, **settings}})[0].objective)
    stats = DataStats("sums.jsonl", for_rewards=ROWS)
    rewards.set_data(stats, stats)
    return rewards(
        ToReward("train", [3, 3, 8, 8], ["2", "5", "4", "x"], [[1], [2], [3], [4]], list("254x"), 2, 0, 9, 1)
    )


def test_functions_are_called_as_trl_calls_them():
    seen = {}

    async def judge(prompts, completions, answer, trainer_state, log_metric, **others):
        seen.update(prompts=prompts, completions=completions, answer=answer, steps=trainer_state.max_steps, **others)
        log_metric("asked", 4)
        return [None, 1, np.float32(0.5), None]

    result = rewarded(judge, "final_number", lambda completion_ids: np.ones(4, bool), reward_weights=[2, 1, 0])
    assert seen["prompts"] == ["1 + 1?", "1 + 1?", TURNS, TURNS] and seen["answer"] == [2, 2, None, None]
    assert seen["completions"][1:3] == ["5", [{"role": "assistant", "content": "4"}]]
    assert seen["completion_ids"] == [[1], [2], [3], [4]] and seen["steps"] == 9 and "prompt" not in seen
    assert result.totals.tolist() == [1, 2, 2, 0]
    assert result.figures["reward"] == 1.25 and result.figures["rewards/judge"] == 0.75
    assert result.figures["rewards/asked"] == 4


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda answer: [1 / each for each in answer], "failed on row 8 of sums.jsonl, with TypeError"),
        (lambda: [1, 1, math.nan, 1], "returned nan for row 8 of"),
        (lambda: [1, "1", 1, 1], "returned '1' for row 3 of"),
        (lambda: 1.0, "a list of 4 numbers"),
        (lambda: [None] * 4, "returned None for rows 3, 8"),
        (lambda solution: [], "missing a required argument: 'solution'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_reward_is_named_with_its_row(function, message):
    with pytest.raises((RewardFailed, litlora.OptionError), match=message):
        rewarded(function)


def test_a_reward_that_raises_leaves_a_run_that_resumes(tied_llama, tmp_path):
    def fragile(completions, trainer_state):
        return [len(text) / (trainer_state.global_step != 1 or is_mended) for text in completions]

    options = options_of("grpo", tied_llama, held_out=0) | {"objective": SAMPLING | {"rewards": [fragile]}}
    is_mended = False
    with pytest.raises(litlora.TrainingError, match=r"fragile failed on row \d of memory.*step-000001") as failure:
        litlora.finetune_lora(**options, out_dir=tmp_path)
    is_mended = True
    assert isinstance(failure.value.__cause__, ZeroDivisionError)
    assert litlora.finetune_lora(**options, out_dir=tmp_path, resume=True).out_dir == tmp_path


def test_a_missing_expected_answer_is_refused(tied_llama, tmp_path):
    rows = [{"question": "1 + 1?", "answer": "2"}, {"question": "Why?", "answer": "So."}]
    with pytest.raises(litlora.DataError, match="Row 2 of memory has no expected answer with a number"):
        litlora.finetune_lora(tied_llama, data=rows, objective={"name": "grpo", "rewards": "final_number"})


def test_code_runs_only_if_the_user_named_it(tied_llama, tmp_path, capsys):
    code, mark, data, recipe = (tmp_path / name for name in ("my rewards.py", "ran", "rows.json", "recipe.yaml"))
    code.write_text(f"open({str(mark)!r}, 'w').close()\ndef size(completions): return list(map(len, completions))")
    data.write_text(json.dumps(prompts(2)))
    settings = options_of("grpo", str(tied_llama), held_out=0) | {
        "data.path": str(data),
        "out_dir": str(tmp_path / "o"),
    }
    recipe.write_text(json.dumps(settings | {"objective": SAMPLING | {"rewards": f"{code}:size"}}))
    assert cli.main(["finetune_lora", "--config", str(recipe)]) == 0
    mark.unlink()

    saved, handler = tmp_path / "o/final/hyperparameters.yaml", http.server.SimpleHTTPRequestHandler
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            for config in (f"http://127.0.0.1:{server.server_port}/recipe.yaml", str(saved)):
                assert cli.main(["finetune_lora", "--config", config]) == 2
                assert "name it yourself" in " ".join(capsys.readouterr().err.split())
        finally:
            server.shutdown()
    litlora.inspect_data(config=saved)
    litlora.load(tmp_path / "o")
    assert not mark.exists()
    assert cli.main(["finetune_lora", "--config", str(saved), "--objective.rewards", f"{code}:size", "--resume"]) == 0
    assert mark.exists()
