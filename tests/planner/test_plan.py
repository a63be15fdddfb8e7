import pytest
import torch

from litlora import OptionError
from litlora.checkpoint.files import write_json
from litlora.checkpoint.folder import Checkpoint
from litlora.model.config import Dtypes, LoRAConfig
from litlora.options.parsing import parse_options
from litlora.planner.plan import GIB, Hardware, make_plan
from tests import tiny


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    """For Mistral-7B, whose weights take 13.5 GiB."""
    folder = tmp_path_factory.mktemp("mistral")
    write_json(folder / "config.json", {"model_type": "mistral"})
    model = Checkpoint.open(str(folder)).empty_model(LoRAConfig(tiny.BLOCK_PARTS, 16), Dtypes.of("bf16-true"))

    def make(free_gib, ranks, length=300, rows=32, device=tiny.CPU, **options):
        examples, hardware = tiny.random_examples([length] * rows), Hardware(device, ranks, free_gib * GIB, 0)
        return make_plan(parse_options(folder, None, options)[0], model, "bf16-true", examples, hardware)

    return make


@pytest.mark.parametrize(("free_gib", "ranks", "policy"), [(24, 4, "none"), (16, 4, "block"), (16, 1, "none")])
def test_auto_shards_only_what_does_not_plainly_fit(plan, free_gib, ranks, policy):
    assert plan(free_gib, ranks).wrap_policy == policy


def test_auto_recomputes_only_if_the_longest_example_needs_it(plan):
    assert not plan(24, 1, length=500).grad_checkpoint
    long = plan(24, 1, length=4000)
    assert long.grad_checkpoint and long.micro_batch_tokens == 4000 and long.predicted_peak_gib < 24


def test_micro_batches_shrink_with_the_memory(plan):
    tight, roomy = plan(22, 1, length=100), plan(80, 1, length=100)
    assert tight.micro_batch_tokens < roomy.micro_batch_tokens and tight.predicted_peak_gib <= 22


def test_explicit_options_are_obeyed(plan):
    chosen = plan(80, 2, wrap_policy="frozen_linear", grad_checkpoint=True, compile=False)
    assert (chosen.wrap_policy, chosen.grad_checkpoint, chosen.compile) == ("frozen_linear", True, False)


def test_auto_compiles_only_a_run_that_repays_it(plan, monkeypatch):
    assert plan(80, 1, rows=1000).compile and not plan(80, 1, length=20, rows=4).compile
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not plan(80, 1, rows=1000).compile
    with pytest.raises(OptionError, match="C\\+\\+ compiler"):
        plan(80, 1, compile=True)


def test_graphs_are_for_small_passes_of_an_unsharded_model(plan, monkeypatch):
    with pytest.raises(OptionError, match="cuda_graphs needs"):
        plan(80, 1, cuda_graphs=True)
    monkeypatch.setattr("litlora.planner.plan.has_flash_attention", lambda *_: True)
    assert plan(80, 1).cuda_graphs and not plan(80, 2, wrap_policy="block").cuda_graphs
    assert not plan(80, 1, length=8000).cuda_graphs and plan(80, 1, length=8000, cuda_graphs=True).cuda_graphs


@pytest.fixture
def mps(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *_: True)
    return torch.device("mps")


def test_on_mps_the_stored_scores_count(plan, mps):
    assert plan(48, 1, length=3000, device=mps).grad_checkpoint and not plan(48, 1, length=3000).grad_checkpoint


def test_a_gpu_is_refused_what_it_lacks(plan, mps, monkeypatch):
    with pytest.raises(OptionError, match="matmul int8 needs"):
        plan(80, 1, device=mps, matmul="int8")
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *_: False)
    with pytest.raises(OptionError, match="has no bfloat16"):
        plan(80, 1, device=mps)


def test_weights_that_cannot_fit_are_refused(plan):
    with pytest.raises(OptionError, match=r"13.5 GiB on each rank, but only 12.0 GiB are free.*--wrap_policy block"):
        plan(12, 2, wrap_policy="none")
