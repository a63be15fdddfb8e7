import functools
import re
import resource
import shutil
import signal
import time

import pytest
import torch

import litlora
from litlora.runs.folder import saved_steps
from litlora.train.trainer import Trainer
from tests.faults import during_step, during_validation
from tests.kills import outcome_of
from tests.processes import Command, complete, is_alive, wait_until


@pytest.fixture(scope="module")
def options(small_run):
    return small_run | {"train.max_steps": 6, "eval.interval": 2, "resume": True}


@pytest.fixture(scope="module")
def uninterrupted(options, tmp_path_factory):
    return outcome_of(litlora.finetune_lora(**options, out_dir=tmp_path_factory.mktemp("whole")).out_dir)


def raise_signal(number):
    return functools.partial(signal.raise_signal, number)


@pytest.fixture
def as_in_a_notebook():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.slow
@pytest.mark.parametrize(
    ("during", "when", "step"),
    [(during_step, 3, 3), (during_step, 2, 2), (during_validation, 3, 4), (during_step, 6, 6)],
    ids=["in a step", "with a validation due", "in a validation", "before the last validation"],
)
@pytest.mark.usefixtures("as_in_a_notebook")
def test_an_interrupt_finishes_the_update_and_saves(during, when, step, options, uninterrupted, tmp_path, monkeypatch):
    during(when, raise_signal(signal.SIGINT), monkeypatch.setattr)
    with pytest.raises(KeyboardInterrupt, match=rf"after step {step} of 6, .*step-00000{step}\. .*resume=True"):
        litlora.finetune_lora(**options, out_dir=tmp_path)
    monkeypatch.undo()
    litlora.finetune_lora(**options, out_dir=tmp_path)
    torch.testing.assert_close(outcome_of(tmp_path), uninterrupted, atol=0, rtol=0)


@pytest.mark.usefixtures("as_in_a_notebook")
def test_a_second_interrupt_stops_at_once(options, tmp_path, monkeypatch):
    during_step(3, lambda: [signal.raise_signal(signal.SIGINT) for _ in "12"], monkeypatch.setattr)
    with pytest.raises(KeyboardInterrupt) as caught:
        litlora.finetune_lora(**options, out_dir=tmp_path)
    assert caught.type is KeyboardInterrupt and not saved_steps(tmp_path)


@pytest.mark.slow
def test_sigterm_to_one_rank_of_a_launcher_saves_for_all(options, uninterrupted, tmp_path):
    prepare = functools.partial(during_step, 3, raise_signal(signal.SIGTERM), rank=1)
    with Command(options | {"wrap_policy": "frozen_linear"}, tmp_path, 2, prepare) as command:
        assert command.statuses() == [143, 143] and "after step 3 of 6" in command.output, command.output
    with Command(options | {"seed": 1}, tmp_path, 2) as command:  # Rank 1 is told, and does not wait.
        assert command.statuses() == [2, 2] and command.output.count("seed was 1337 and is 1") == 2
    complete(options, tmp_path)
    torch.testing.assert_close(outcome_of(tmp_path), uninterrupted, atol=5e-5, rtol=0)
    assert "is finished" in complete(options, tmp_path, 2)


@pytest.mark.slow
def test_ctrl_c_reaches_the_ranks_that_we_started(options, tmp_path):
    with Command(options | {"devices": 2, "wrap_policy": "pipeline", "train.max_steps": 10**5}, tmp_path) as command:
        command.wait_for("step 1/")
        family = command.family()
        family[0].send_signal(signal.SIGINT)
        assert command.statuses() == [130] and len(family) == 3 and not any(map(is_alive, family))
        (step,) = re.findall(r"Interrupted after step (\d+) .* --resume true", command.output)
        assert saved_steps(tmp_path)[-1] == int(step) and "Traceback" not in command.output


def stuck_for_good():
    time.sleep(1000)


def stuck_in_the_next_forward_pass():
    torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: stuck_for_good())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "action", "message"),
    [
        ("block", stuck_for_good, r"Error: Rank 1 hangs in stuck_for_good \(test_interruptions.py:\d+\)\. No rank"),
        ("pipeline", stuck_in_the_next_forward_pass, r"Error: Rank 1 hangs in stuck_for_good \(.*\d\)\. No rank"),
        ("none", raise_signal(signal.SIGSTOP), "Error: Rank 1 stopped answering"),
        ("none", raise_signal(signal.SIGKILL), "Error: Rank 1 stopped answering"),
    ],
    ids=["stuck", "stuck in a stage", "frozen", "dead"],
)
def test_a_hung_or_dead_rank_is_named_without_a_supervisor(policy, action, message, options, tmp_path):
    prepare = functools.partial(during_step, 4, action, rank=1)
    settings = {"wrap_policy": policy, "train.hang_timeout": 4, "train.save_interval": 2}
    with Command(options | settings, tmp_path, 2, prepare) as command:
        wait_until(lambda: command.processes[0].exitcode is not None)
        assert command.processes[0].exitcode == 1 and re.search(message, command.output), command.output
        if action is stuck_for_good:
            assert command.statuses() == [1, 1]
    assert saved_steps(tmp_path) == [2]


@pytest.mark.slow
def test_a_frozen_rank_of_ours_is_named_and_ended(options, tmp_path):
    settings = {"devices": 2, "train.max_steps": 10**5, "train.hang_timeout": 4, "train.save_interval": 5}
    with Command(options | settings, tmp_path) as command:
        command.wait_for("Saved")
        family = command.family()
        next(process for process in family[1:] if process.environ()["RANK"] == "1").suspend()
        assert command.statuses() == [1] and not any(map(is_alive, family))
        assert re.search(r"Error: Rank 1 stopped answering.* To continue from .*step-", command.output), command.output


def shrink_the_disk():
    """Writes now fail part-way, as on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


@pytest.mark.slow
def test_a_full_disk_keeps_the_previous_checkpoint(options, uninterrupted, tmp_path):
    litlora.finetune_lora(**options | {"train.max_time": 1e-9}, out_dir=tmp_path)
    prepare = functools.partial(during_step, 2, shrink_the_disk)
    with Command(options | {"train.save_interval": 2, "train.keep_checkpoints": 1}, tmp_path, 1, prepare) as command:
        assert command.statuses() == [1] and "Traceback" not in command.output
        assert re.search(r"Could not save .*step-000002: .*free space.* continue from .*step-000001", command.output)
    assert saved_steps(tmp_path) == [1] and not list(tmp_path.glob(".*"))
    litlora.finetune_lora(**options, out_dir=tmp_path)
    torch.testing.assert_close(outcome_of(tmp_path), uninterrupted, atol=0, rtol=0)


def test_an_out_dir_that_cannot_take_the_result_is_found_before_training(options, tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "accumulate", lambda *_: pytest.fail("it trained"))
    (tmp_path / "file").touch()
    with pytest.raises(litlora.OptionError, match="Can't write to the out_dir"):
        litlora.finetune_lora(**options, out_dir=tmp_path / "file" / "run")
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr("shutil.disk_usage", lambda path: usage)
    with pytest.raises(litlora.OptionError, match="but saving the result takes"):
        litlora.finetune_lora(**options, out_dir=tmp_path / "run")
