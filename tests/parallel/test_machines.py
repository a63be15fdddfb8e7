"""Several machines, played by two launchers on loopback."""

import json
import os
import socket
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

import litlora
from litlora.parallel.devices import Devices
from litlora.train.result import Result
from litlora.train.start import run
from tests.runs import assert_same_training, job_of


@pytest.fixture(scope="module")
def options(small_run, untied_qwen):
    spectral = {"optimizer.name": "spectral"}  # Under HSDP it sums its shards within a replica only.
    return small_run | spectral | {"checkpoint_dir": untied_qwen, "train.max_norm": 0.3, "lora_dropout": 0.1}


@pytest.fixture(scope="module")
def expected(options, tmp_path_factory):
    return litlora.finetune_lora(**options, out_dir=tmp_path_factory.mktemp("alone"))


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def run_machines(launchers, options, folder):
    """Each machine has a disk of its own. Returns the result, and what each printed."""
    flags = [f"--{name}={value}" for name, value in (options | {"num_nodes": 2, "out_dir": "run"}).items()]
    processes = []
    for index, (command, environment) in enumerate(launchers):
        (disk := folder / str(index)).mkdir()
        environment = (
            os.environ | environment | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}
        )
        command = [sys.executable, *command, "-m", "litlora", "finetune_lora", *flags]
        processes.append(subprocess.Popen(command, cwd=disk, env=environment, stdout=subprocess.PIPE, text=True))
    try:
        printed = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.terminate()
    assert [process.returncode for process in processes] == [0, 0] and not list((folder / "1").iterdir())
    return Result.read(folder / "0" / "run"), printed


@pytest.mark.slow
def test_under_torchrun_each_machine_shards_a_replica_of_its_own(options, expected, port, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    launchers = [([*torchrun, f"--master-port={port}", f"--node-rank={node}"], {}) for node in range(2)]
    result, printed = run_machines(launchers, options | {"wrap_policy": "block"}, tmp_path)
    assert_same_training(result, expected)
    assert printed[0].count("Plan: 4 x cpu") == 1 and "with 2 replicas" in printed[0] and not printed[1]
    half = expected.ranks[0].weights_gib / 2
    assert [rank.weights_gib for rank in result.ranks] == pytest.approx([half] * 4, rel=0.05)


@pytest.mark.slow
def test_under_srun(options, expected, port, tmp_path):
    step = {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", "SLURM_NNODES": "2", "SLURM_STEP_NODELIST": "127.0.0.1"}
    step |= {"SLURM_LOCALID": "0", "MASTER_PORT": port}
    launchers = [([], step | {"SLURM_PROCID": node, "SLURM_NODEID": node}) for node in "01"]
    result, _ = run_machines(launchers, options | {"wrap_policy": "frozen_linear"}, tmp_path)
    assert_same_training(result, expected)
    assert json.loads((result.out_dir / "summary.json").read_text())["plan"]["shard_ranks"] == 2


def test_a_batch_script_or_an_interactive_shell_starts_its_own_ranks(monkeypatch):
    for name, value in {"SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_NNODES": "1"}.items():
        monkeypatch.setenv(name, value)
    assert Devices.choose("cpu", 2) == Devices("cpu", 2)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    assert Devices.choose("cpu") == Devices("cpu", 4, 1, "srun")
    with pytest.raises(litlora.OptionError, match="devices is 2, but srun started 4 ranks"):
        Devices.choose("cpu", 2)
    with pytest.raises(litlora.OptionError, match="num_nodes is 3, but srun started ranks on 1"):
        Devices.choose("cpu", 4, 3)
    monkeypatch.setenv("SLURM_PTY_PORT", "1")
    assert Devices.choose("cpu", 2) == Devices("cpu", 2)


def test_machines_with_different_data_are_refused(options, val_file, tmp_path):
    with job_of(options, tmp_path / "a") as job, job_of(options | {"data.path": val_file}, tmp_path / "b") as other:
        ranks = SimpleNamespace(gather=lambda identity: [identity, other.identity])
        with mock.patch("litlora.train.start.Ranks", return_value=ranks), pytest.raises(litlora.OptionError) as refusal:
            run(job, print)
    assert "Rank 1 was given a different run" in str(refusal.value) and "training data was 15 rows" in str(
        refusal.value
    )


@pytest.mark.parametrize("change", [{"wrap_policy": "pipeline"}, {"eval.interval": 2}, {"train.micro_batch_size": 1}])
def test_machines_that_would_wait_for_each_other_are_refused(change, options, tmp_path):
    with job_of(options, tmp_path / "a") as job, job_of(options | change, tmp_path / "b") as other:
        ranks = SimpleNamespace(gather=lambda identity: [identity, other.identity])
        ((name, value),) = change.items()
        refused = pytest.raises(litlora.OptionError, match=f"{name} is {value} there and .* on rank 0")
        with mock.patch("litlora.train.start.Ranks", return_value=ranks), refused:
            run(job, print)


def test_num_nodes_needs_a_launcher():
    with pytest.raises(litlora.OptionError, match="torchrun --nnodes 2"):
        Devices.choose("cpu", 1, 2)
