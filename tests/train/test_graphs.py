import contextlib

import pytest
import torch

import litlora
from litlora.batch import Batch
from litlora.data.batches import global_batches
from litlora.model.graphs import CudaGraphs
from litlora.parallel.fabric import Ranks
from litlora.train.setup import LoadedModel, set_up
from tests import tiny
from tests.flash_stand_in import flash_on_the_cpu
from tests.runs import adapter_of, assert_same_training, job_of, run_together


@pytest.fixture
def graphs_on_the_cpu(monkeypatch):
    """A replay runs again on the captured batch, whose host values are stale just as a real graph's are."""
    captures = []

    def capture(self, inputs):
        inputs = type(inputs)(**vars(inputs) | {name: t.clone() for name, t in inputs.tensors().items()})
        captures.append(type("Graph", (), {"replay": lambda _: self._run_batch(inputs)})())
        return captures[-1], inputs

    monkeypatch.setattr(CudaGraphs, "_capture", capture)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)

    @contextlib.contextmanager
    def enter():
        with flash_on_the_cpu(monkeypatch):
            yield captures

    return enter


@pytest.mark.slow
@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_padded_batches_in_reused_buffers_train_the_same(small_run, dropout, graphs_on_the_cpu, tmp_path):
    options = small_run | {"lora_dropout": dropout, "train.epochs": 4, "out_dir": tmp_path / "run"}
    expected = litlora.finetune_lora(**options)
    with graphs_on_the_cpu() as captures:
        result = litlora.finetune_lora(**options)
        assert not litlora.finetune_lora(**options | {"cuda_graphs": False}).plan.cuda_graphs
    assert result.plan.cuda_graphs and 1 < len(captures) < result.steps  # One is the start-up check's.
    assert_same_training(result, expected)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["on a block", "on the model"])
def test_a_replay_that_differs_is_not_used(small_run, graphs_on_the_cpu, where, tmp_path, monkeypatch, capsys):
    options = small_run | {"out_dir": tmp_path / "run"}
    expected, refill = litlora.finetune_lora(**options), Batch.refill

    def spoil(self, source):
        refill(self, source)
        if where == "on a block" or source.targets is not None:
            self.tokens.zero_()

    monkeypatch.setattr(Batch, "refill", spoil)
    with graphs_on_the_cpu():
        result = litlora.finetune_lora(**options)
        with pytest.raises(litlora.OptionError, match=r"cuda_graphs was asked for, but .* Use --cuda_graphs auto"):
            litlora.finetune_lora(**options, cuda_graphs=True)
    assert not result.plan.cuda_graphs and capsys.readouterr().out.count("in place of cuda_graphs, because") == 1
    assert_same_training(result, expected)


def test_a_sweeps_trial_drops_its_graphs_if_another_ranks_replay_differs(small_run, graphs_on_the_cpu, tmp_path):
    with graphs_on_the_cpu(), job_of(small_run, tmp_path) as job:
        ranks = Ranks(job.devices)
        loaded = LoadedModel(set_up(job, ranks, print))
        assert loaded.trainer(job).plan.cuda_graphs
        theirs = iter([None, "a replay gave other results"])  # Of the capture, and of the replay
        ranks.gather = lambda own: [own, next(theirs)]
        assert not loaded.trainer(job).plan.cuda_graphs


@pytest.fixture(scope="module")
def gpu_run(small_run, tmp_path_factory):
    shape = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "sliding_window": 24}
    model = tiny.write_checkpoint(tmp_path_factory.mktemp("wider"), "mistral", **shape)
    settings = {"accelerator": "cuda", "precision": None, "lora_r": 8, "optimizer.lr": 1e-3, "train.epochs": 3}
    return small_run | settings | {"checkpoint_dir": model}


def assert_same_in_16_bits(result, expected):
    assert result.train_loss == pytest.approx(expected.train_loss, rel=5e-3)
    assert result.val_loss == pytest.approx(expected.val_loss, rel=5e-3)
    ups = ({name: t for name, t in adapter_of(run).items() if "lora_B" in name} for run in (result, expected))
    assert tiny.relative_error(*ups) < 0.15


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True], ids=["uncompiled", "compiled"])
@pytest.mark.parametrize(
    "more",
    [{}, {"precision": "16-mixed"}, {"lora_dropout": 0.1, "lora_head": True, "grad_checkpoint": True}],
    ids=["default", "float16", "dropout, head and activation checkpointing"],
)
def test_a_graphed_run_equals_an_eager_one_and_the_cpu(gpu_run, compiled, more, tmp_path):
    options = gpu_run | more | {"out_dir": tmp_path / "run"}
    graphed = litlora.finetune_lora(**options, compile=compiled)
    assert graphed.plan.cuda_graphs and graphed.plan.compile == compiled
    assert_same_in_16_bits(graphed, litlora.finetune_lora(**options, compile=False, cuda_graphs=False))
    assert_same_in_16_bits(graphed, litlora.finetune_lora(**options | {"accelerator": "cpu", "precision": "32-true"}))


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True], ids=["uncompiled", "compiled"])
def test_a_graphed_int8_run_follows_the_exact_one(gpu_run, compiled, tmp_path):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no int8 kernels")
    options = gpu_run | {"out_dir": tmp_path / "run"}
    exact, int8 = litlora.finetune_lora(**options), litlora.finetune_lora(**options, matmul="int8", compile=compiled)
    assert int8.train_loss == pytest.approx(exact.train_loss, rel=0.01)
    assert int8.ranks[0].weights_gib < 0.65 * exact.ranks[0].weights_gib


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
def test_a_step_never_waits_for_the_gpu(gpu_run, graphs, tmp_path):
    with job_of(gpu_run | {"cuda_graphs": graphs, "precision": "16-mixed"}, tmp_path) as job:
        trainer, global_batch = (
            set_up(job, Ranks(job.devices), print),
            next(global_batches(job.train, job.options.train, 0)),
        )
        try:
            for mode in ("default", "error"):  # The first time may capture a graph.
                torch.cuda.set_sync_debug_mode(mode)
                for batch in trainer.micro_batches(global_batch):
                    trainer.accumulate(batch)
                outcome = trainer.optimizer.step(global_batch.trained_tokens, 1e-3)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert outcome.isfinite().all()


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_every_policy_on_two_gpus_equals_one(gpu_run, tmp_path):
    expected = litlora.finetune_lora(**gpu_run, out_dir=tmp_path / "one")
    policies = ("none", "block", "ignored_states", "frozen_linear", "pipeline")
    runs = {policy: gpu_run | {"wrap_policy": policy, "compile": True, "grad_checkpoint": True} for policy in policies}
    for result in run_together(runs, 2, tmp_path).values():
        assert_same_in_16_bits(result, expected)
