"""A fast path that can't import, compile or agree is replaced, with one line that says why."""

import contextlib
import sys
import types
from dataclasses import replace

import pytest
import torch

import litlora
from litlora.checkpoint.folder import Checkpoint
from litlora.model import fast_paths
from litlora.model import transforms as compiling
from litlora.model.config import DeltaNetConfig, Dtypes, LoRAConfig
from litlora.model.fast_paths import Case, FastPaths, Outcome
from litlora.model.graphs import CudaGraphs
from litlora.ops import attention
from litlora.ops.kernels import uses
from tests import tiny
from tests.families.variants import VARIANTS, write_variant
from tests.flash_stand_in import flash_on_the_cpu
from tests.runs import assert_same_training

LORA = LoRAConfig(frozenset({"query", "value", "gate", "up", "down"}), rank=8, alpha=16)
CUDA = torch.device("cuda", 0)
WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32}


def empty_model(folder, precision="32-true", matmul="exact", quantize=None, lora=LORA):
    return Checkpoint.open(str(folder)).empty_model(lora, Dtypes.of(precision, matmul), quantize)


def flash_is_on(model, device=tiny.CPU):
    return uses("flash_attention", device, model.dtypes.weights, model.config.attentions[0].head_size)


class WrongGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: 1.2 * gradient)


FAULTS = {
    "values differed from the reference by 20.0%": lambda y: 1.2 * y,
    "gradients differed from the reference by 20.0%": WrongGradient.apply,
    "values differed from the reference by nan%": lambda y: y * torch.nan,
    "raised ModuleNotFoundError: No module named 'no_such_kernel'": lambda y: __import__("no_such_kernel"),
}


@pytest.mark.parametrize("reason", FAULTS)
def test_a_kernel_that_fails_is_switched_off(tied_llama, reason, monkeypatch):
    model, lines, flash = empty_model(tied_llama), [], attention.flash_attention
    with flash_on_the_cpu(monkeypatch):
        assert {"flash_attention", "cuda_graphs"} <= FastPaths(Case.on(tiny.CPU, model), lines.append).used
        assert flash_is_on(model) and not lines
        monkeypatch.setattr(attention, "flash_attention", lambda *given: FAULTS[reason](flash(*given)))
        assert not {"flash_attention", "cuda_graphs"} & FastPaths(Case.on(tiny.CPU, model), lines.append).used
        assert not flash_is_on(model) and len(lines) == 1 and reason in lines[0]


def test_a_kernel_that_fails_on_another_rank_is_switched_off(tied_llama, monkeypatch):
    def gather(own):
        return [own, Outcome(own.name, "it broke", failed=True) if own.name == "flash_attention" else own]

    model, lines = empty_model(tied_llama), []
    with flash_on_the_cpu(monkeypatch):
        FastPaths(Case.on(tiny.CPU, model), lines.append, gather)
        assert not flash_is_on(model)
    assert lines == ["Using the memory-efficient kernel in place of flash_attention, because on rank 1, it broke."]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["no compiler", "wrong gradients"])
def test_a_run_whose_compiled_code_fails_is_planned_again_without_it(small_run, fault, tmp_path, monkeypatch, capsys):
    def compile_badly(function):
        def call(*arguments):
            result = function(*arguments)
            if torch._dynamo.eval_frame._stance.stance == "force_eager":
                return result
            if fault == "no compiler":
                raise RuntimeError("wrapped") from FileNotFoundError("cc1plus")
            return WrongGradient.apply(result) if torch.is_tensor(result) else result

        return call

    options = small_run | {"out_dir": tmp_path / "run"}
    expected = litlora.finetune_lora(**options)
    monkeypatch.setattr(compiling, "_compile", compile_badly)
    monkeypatch.setattr("litlora.planner.planner._FLOPS_WORTH_COMPILING", {"cpu": 0})
    result = litlora.finetune_lora(**options)
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "in place of compile" in line]
    assert ("FileNotFoundError: cc1plus" if fault == "no compiler" else "gradients differed") in line
    assert not result.plan.compile
    assert_same_training(result, expected)
    with pytest.raises(litlora.OptionError, match=r"compile was asked for, but .* Use --compile auto"):
        litlora.finetune_lora(**options, compile=True)


def test_a_path_that_is_asked_for_and_lacks_something_is_an_error(tied_llama, monkeypatch):
    with pytest.raises(litlora.OptionError, match=r"int8 was asked for, but it needs a CUDA GPU\. Use --matmul exact"):
        FastPaths.assumed(empty_model(tied_llama, "bf16-true", "int8"), "mps").require()
    with pytest.raises(litlora.OptionError, match="fp8 was asked for, but it needs a 16-bit precision"):
        FastPaths.assumed(empty_model(tied_llama, "32-true", "fp8"), "cuda").require()
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(litlora.OptionError, match=r"needs a C\+\+ compiler"):
        FastPaths(Case.on(tiny.CPU, empty_model(tied_llama))).require(["compile"])


@pytest.mark.parametrize(
    ("capability", "chosen"),
    [
        ((7, 5), {"efficient_attention"}),
        ((8, 6), {"flash_attention", "experts_triton", "cuda_graphs"}),
        ((9, 0), {"flash_attention", "experts_triton", "grouped_mm", "cuda_graphs"}),
    ],
)
def test_each_card_is_offered_what_it_runs_well(capability, chosen, tmp_path):
    model = empty_model(tiny.write_checkpoint(tmp_path, "mixtral", **WIDE), "bf16-true")
    used = FastPaths(Case(model, CUDA, capability, device_present=False)).used
    assert used & {"efficient_attention", "flash_attention", "experts_triton", "grouped_mm", "cuda_graphs"} == chosen


@pytest.mark.parametrize(
    ("variant", "sizes", "chosen"),
    [
        ("gemma4", {"global_head_dim": 512}, {"flash_attention", "efficient_attention", "cuda_graphs"}),
        ("gemma4", {"global_head_dim": 20}, {"flash_attention"}),  # Its global blocks would read `segments`.
        ("qwen3_5", {}, {"flash_attention", "delta_rule", "cuda_graphs"}),
    ],
)
def test_each_mixer_is_offered_its_own_kernel(variant, sizes, chosen, tmp_path):
    model = empty_model(tiny.write_checkpoint(tmp_path, variant, **VARIANTS[variant][1] | sizes), "bf16-true")
    used = FastPaths.assumed(model, "cuda").used
    assert used & {"efficient_attention", "flash_attention", "delta_rule", "cuda_graphs"} == chosen


@pytest.mark.parametrize(
    ("capability", "triton", "fla", "need"),
    [
        ((9, 0), "3.6.0", "0.6.2", "Triton 3.7.1"),
        ((8, 0), "3.6.0", "0.6.2", ""),
        ((9, 0), "3.7.1", "0.6.2", ""),
        ((8, 0), "3.9.0", "0.4.1", "the fla-core package"),
    ],
)
def test_flas_kernels_are_kept_from_versions_that_break_them(capability, triton, fla, need, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", types.SimpleNamespace(__version__=triton))
    monkeypatch.setattr(fast_paths.metadata, "distributions", lambda name: [types.SimpleNamespace(version=fla)])
    model = types.SimpleNamespace(config=types.SimpleNamespace(mixers=[DeltaNetConfig(2, 4, 128, 128, 4)]))
    lacks = fast_paths.FAST_PATHS["delta_rule"].lacks(Case(model, CUDA, capability))
    assert lacks.startswith(need) if need else lacks is None


@pytest.mark.parametrize("variant", ["gemma4", "qwen4_moe", "lfm3"])
def test_the_check_of_compiling_covers_each_kind_of_block(variant, tmp_path, monkeypatch):
    model, compiled = empty_model(write_variant(variant, tmp_path)), []
    monkeypatch.setattr(compiling, "_compile", lambda half: compiled.append(half.__self__.config) or half)
    monkeypatch.setattr(fast_paths.shutil, "which", lambda compiler: compiler)
    paths = FastPaths(Case.on(tiny.CPU, model), pytest.fail)
    assert paths.check_on_demand("compile") and set(compiled) == set(model.config.blocks)


@pytest.fixture(scope="module")
def wide_llama(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("wide"), "mistral", **WIDE, sliding_window=24)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("mistral", {}),
        ("mistral", {"precision": "32-true"}),
        ("mistral", {"quantize": "nf4"}),
        ("mistral", {"matmul": "int8"}),
        ("mistral", {"matmul": "fp8"}),
        ("mistral", {"lora": replace(LORA, dropout=0.1, dora=True)}),
        ("mistral", {"lora": LoRAConfig(every_weight=True)}),
        ("gemma2", {}),
        ("mixtral", {}),
    ],
)
def test_every_path_that_the_card_has_passes_its_check(family, more, tmp_path):
    precision = "bf16-true" if torch.cuda.get_device_capability() >= (8, 0) else "16-mixed"
    model = empty_model(tiny.write_checkpoint(tmp_path, family, **WIDE), **{"precision": precision} | more)
    paths = FastPaths(Case.on(CUDA, model))
    paths.check_on_demand("cuda_graphs", cast_adapters=True)
    assert [outcome for outcome in paths.outcomes.values() if outcome.failed] == []
    assert "cross_entropy" in paths.used and (family != "mistral" or "cuda_graphs" in paths.used)


@pytest.mark.gpu
def test_a_broken_flash_attention_3_leaves_version_2(wide_llama, monkeypatch):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("only Hopper has FlashAttention 3")
    old = types.ModuleType("flash_attn_interface")  # Without the ops that torch looks for
    monkeypatch.setitem(sys.modules, old.__name__, old)
    monkeypatch.setattr(fast_paths.importlib.util, "find_spec", lambda name: True)
    model, lines = empty_model(wide_llama, "bf16-true"), []
    paths = FastPaths(Case.on(CUDA, model), lines.append)
    assert len(lines) == 1 and lines[0].startswith("Using FlashAttention 2 in place of flash_attention_3, because")
    assert flash_is_on(model, CUDA) and paths.check_on_demand("cuda_graphs")


@pytest.mark.gpu
def test_without_triton_one_line_says_so(wide_llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton.runtime", None)
    lines = []
    used = FastPaths(Case.on(CUDA, empty_model(wide_llama, "16-mixed", quantize="nf4")), lines.append).used
    assert len(lines) == 1 and "C compiler" in lines[0]
    assert "cuda_graphs" in used and not used & {"cross_entropy", "dequantise", "compile"}


@pytest.mark.gpu
def test_a_graph_works_after_a_capture_that_ran_out_of_memory():
    """cuBLAS would keep its workspace in the pool of the failed capture."""
    x, y = torch.ones(64, 64, device=CUDA), torch.zeros(64, 64, device=CUDA)
    torch.mm(x, x)
    before = torch.cuda.memory_allocated()
    for size in (2**50, 1):
        graphs = CudaGraphs(lambda _, n=size: (y.copy_(x @ x), x.new_empty(n)), CUDA)
        with pytest.raises(torch.OutOfMemoryError) if size > 1 else contextlib.nullcontext():
            graphs(tiny.prompt_batch([1, 2]))
        del graphs
        torch.cuda.empty_cache()
        assert torch.cuda.memory_allocated() < before + 2**16
    assert y.unique().tolist() == [64]


@pytest.mark.gpu
def test_an_invalidated_capture_raises_its_cause_and_leaves_the_allocator_working():
    x = torch.ones(64, device=CUDA)
    with pytest.raises(RuntimeError) as caught:
        CudaGraphs(lambda _: x.sum().item(), CUDA)(tiny.prompt_batch([1, 2]))
    assert any(entry.name == "<lambda>" for entry in caught.traceback)
    torch.empty(2**28, dtype=torch.uint8, device=CUDA)
    held = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= held - 2**27 and torch.rand(3, device=CUDA).shape == (3,)
