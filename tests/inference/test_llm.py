import gc
import shutil
import weakref

import pytest
import torch

import litlora
from litlora.generation.engine import Engine
from litlora.inference.device_map import GIB, Place, SharedWeights, choose_device_map
from litlora.model.config import AttentionConfig, BlockConfig, Dtypes, GPTConfig, LoRAConfig
from litlora.model.gpt import GPT
from litlora.model.graphs import CudaGraphs
from tests import oracles, tiny
from tests.families.variants import write_variant
from tests.generation.test_engine import LORA, check_comings_and_goings, small_chunks, together  # noqa: F401

EXACT = {"accelerator": "cpu", "precision": "32-true"}
TEXTS = [list(range(9, 40)), [*range(9, 30), 3, 4], [200]]


@torch.no_grad()
def assert_predicts_as(llm, oracle):
    expected = [oracle(torch.tensor([text])).logits[0, -4:] for text in TEXTS]
    torch.testing.assert_close(llm.logits(TEXTS, last=4), expected, atol=3e-5, rtol=1e-5)


def frozen_addresses(model):
    return {p.data_ptr() for p in model.parameters() if not p.requires_grad}


def test_adapters_are_switched_and_swapped_on_one_copy_of_the_weights(peft_adapters, untied_qwen):
    (first, first_oracle), (second, second_oracle) = peft_adapters
    llm, plain = litlora.load(first, **EXACT), oracles.transformers_model(untied_qwen)
    addresses = frozen_addresses(llm.model)
    assert_predicts_as(llm.base, plain)
    assert_predicts_as(llm, first_oracle)
    llm.load_adapter(second)
    assert_predicts_as(llm, second_oracle)
    assert frozen_addresses(llm.model) == addresses and llm.model.decoder is llm.base.model.decoder
    llm.load_adapter(None)
    assert_predicts_as(llm, plain)


def test_a_refused_adapter_leaves_the_loaded_one(peft_adapters, tmp_path):
    (first, oracle), (second, second_oracle) = peft_adapters
    llm, other = litlora.load(first, **EXACT), shutil.copytree(second, tmp_path / "other")
    tiny.edit_json(other / "adapter_config.json", base_model_name_or_path="org/another")
    for path, message in ((other, "trained on org/another"), (tmp_path, "not an adapter")):
        with pytest.raises(litlora.CheckpointError, match=message):
            llm.load_adapter(path)
    assert_predicts_as(llm, oracle)
    llm.load_adapter(other, check_base=False)
    assert_predicts_as(llm, second_oracle)


@pytest.mark.slow
def test_an_adapter_runs_on_the_quantised_base_that_it_was_trained_on(small_run, tmp_path):
    wide = tiny.write_checkpoint(tmp_path / "wide", hidden_size=64, intermediate_size=64, head_dim=16)
    options = small_run | {"checkpoint_dir": wide, "quantize": "bnb.nf4-dq"}
    run = litlora.finetune_lora(**options, out_dir=tmp_path / "run")
    llm, dense = (litlora.load(run.out_dir, quantize=quantize, **EXACT) for quantize in (None, "none"))
    assert llm.model.blocks[0].qkv.quant_format is not None and dense.model.blocks[0].qkv.quant_format is None
    torch.testing.assert_close(litlora.load(run.out_dir, stream_layers=True, **EXACT).logits(TEXTS), llm.logits(TEXTS))
    plain = litlora.load(wide, quantize="bnb.nf4-dq", **EXACT)
    torch.testing.assert_close(llm.base.logits(TEXTS), plain.logits(TEXTS))
    with pytest.raises(litlora.CheckpointError, match="trained with quantize"):
        litlora.load(wide, **EXACT).load_adapter(run.out_dir)


def test_unloading_frees_the_weights_whoever_still_refers_to_the_model(peft_adapters):
    with litlora.load(peft_adapters[0][0]) as llm:
        base, chat = llm.base, llm.chat(max_new_tokens=2)
        chat.say("Hi")
        storages = [weakref.ref(p.untyped_storage()) for p in llm.model.parameters()]
        assert all(storage() is not None for storage in storages)
    assert all(storage() is None for storage in storages)
    for use in (llm.generate, base.generate, chat.say):
        with pytest.raises(litlora.OptionError, match="unloaded"):
            use("Hi")


@pytest.mark.parametrize("options", [{"stream_layers": True}, {"devices": 2}, {"memory_limit": 560_000 / GIB}], ids=str)
def test_spreading_and_streaming_change_nothing(options, peft_adapters, untied_qwen):
    folder, oracle = peft_adapters[1]
    llm = litlora.load(folder, **options, **EXACT)
    assert not llm.device_map.is_on_one_device
    assert_predicts_as(llm, oracle)
    assert_predicts_as(llm.base, oracles.transformers_model(untied_qwen))
    assert together(llm.engine()) == together(litlora.load(folder, **EXACT).engine())
    for unit, where in llm.device_map.places.items():
        held = [not p.is_meta for p in llm.model.get_submodule(unit).parameters() if not p.requires_grad]
        assert set(held) == {where.offload is None}


@pytest.mark.parametrize("variant", ["gpt2", "gemma4", "qwen3_5_moe"])
def test_other_families_stream_too(variant, tmp_path):
    llm = litlora.load(write_variant(variant, tmp_path), stream_layers=True, devices=2, **EXACT)
    assert_predicts_as(llm, oracles.transformers_model(tmp_path))


def test_blocks_are_offloaded_to_the_cpu(peft_adapters):
    folder, oracle = peft_adapters[1]
    llm = litlora.load(folder, **EXACT)
    model, values = llm._empty(llm.source.adapter)
    device_map = choose_device_map(model, [tiny.CPU], lambda _: 560_000, 30_000, spread=False, stream=False)
    assert {"cpu", "disk"} <= {where.offload for where in device_map.places.values()}
    llm._model = SharedWeights(llm._checkpoint, llm._dtypes, None, device_map).attach(model, values)
    assert_predicts_as(llm, oracle)


def test_a_70b_model_takes_the_devices_that_it_needs():
    blocks = (BlockConfig(AttentionConfig(heads=64, kv_heads=8, head_size=128), mlp_width=28672),) * 80
    config = GPTConfig(vocab_size=128256, width=8192, context=8192, blocks=blocks, norm_eps=1e-5, tied_head=False)
    with torch.device("meta"):
        model = GPT(config, LoRAConfig(), Dtypes.of("bf16-true"))
    gpus = [torch.device("cuda", index) for index in range(4)]

    def blocks(gib, host=0, devices=gpus, spread=False):
        placed = choose_device_map(model, devices, lambda _: gib * GIB, host * GIB, spread, stream=False).places
        return [placed[f"blocks.{index}"] for index in range(80)]

    assert blocks(140) == [Place(gpus[0])] * 80
    assert blocks(72) == [Place(gpus[0])] * 39 + [Place(gpus[1])] * 41
    assert {where.device for where in blocks(140, spread=True)} == set(gpus)
    offloads = [where.offload for where in blocks(22, host=64, devices=gpus[:1])]
    assert offloads == [None] * 8 + ["cpu"] * 40 + ["disk"] * 32  # A block is 1.59 GiB.
    with pytest.raises(litlora.OptionError, match=r"needs 4\.\d+ GiB on a device, and there are 2 GiB"):
        blocks(2, devices=gpus[:1])


@pytest.fixture
def replays(monkeypatch):
    """A replay runs the forward pass on the captured batch, whose host values are stale just as a real graph's are."""
    counts = []

    def capture(self, inputs):
        counts.append(0)

        def replay(_):
            counts[-1] += 1
            self._run_batch(inputs)

        return type("Graph", (), {"replay": replay})(), inputs

    monkeypatch.setattr(CudaGraphs, "_capture", capture)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr("litlora.generation.engine.can_graph", lambda *_: True)
    return counts


def graphed(model, say=pytest.fail):
    return Engine(model, may_graph=True, say=say)


def test_graphed_steps_equal_eager_ones(peft_adapters, replays, small_chunks):  # noqa: F811
    llm = litlora.load(peft_adapters[0][0], **EXACT)
    assert together(graphed(llm.model)) == together(Engine(llm.model))
    assert len(replays) > 3 and sum(replays) >= 29


@pytest.mark.parametrize("variant", ["llama", "lfm2"])
def test_repeating_and_padding_a_graphed_step_change_no_slot(variant, tmp_path, replays, small_chunks, monkeypatch):  # noqa: F811
    monkeypatch.setattr("litlora.generation.engine.CAPACITY_STEP", 32)
    model, _ = tiny.load_model(write_variant(variant, tmp_path), LORA)
    list(check_comings_and_goings(model, graphed(model)))
    assert max(replays) > 2


def test_a_graphed_models_cache_goes_with_it(peft_adapters, replays, request):
    engine = graphed(litlora.load(peft_adapters[0][0], **EXACT).model)
    request.addfinalizer(gc.enable)
    gc.disable()
    together(engine)
    cache = weakref.ref(engine._slots[engine.model]._caches[0])
    del engine
    assert replays and cache() is None


def test_a_graph_that_differs_is_dropped(peft_adapters, replays, monkeypatch):
    monkeypatch.setattr("litlora.batch.Batch.refill", lambda self, source: None)
    llm, said = litlora.load(peft_adapters[0][0], **EXACT), []
    for _ in range(2):
        assert together(graphed(llm.model, said.append)) == together(Engine(llm.model))
    (line,) = said
    assert replays == [2] and line.startswith("Generating without CUDA graphs, because a replay's logits differed")


def test_a_model_that_has_diverged_does_not_blame_its_graph(peft_adapters, replays):
    model = litlora.load(peft_adapters[0][0], **EXACT).model
    model.norm.weight.fill_(torch.nan)
    engine = graphed(model)
    engine._agree = lambda tokens: [0] * len(tokens)
    together(engine)
    assert sum(replays) == 29


@pytest.mark.gpu
def test_a_step_that_cannot_be_captured_runs_eagerly(peft_adapters, capsys):
    llm = litlora.load(peft_adapters[1][0], accelerator="cuda", precision="32-true")
    llm.model.norm.register_forward_hook(lambda *_: torch.cuda.synchronize())
    few = {"limits": [4, 2, 3, 1]}
    assert together(llm.engine(), **few) == together(litlora.load(peft_adapters[1][0], **EXACT).engine(), **few)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Generating without CUDA graphs, because its check raised") and "captur" in line
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [{}, {"cuda_graphs": False}, {"stream_layers": True}, {"devices": -1}, {"memory_limit": 560_000 / GIB}],
    ids=str,
)
def test_a_gpu_writes_what_the_cpu_does(options, peft_adapters, capsys):
    folder = peft_adapters[1][0]
    on_gpu = litlora.load(folder, accelerator="cuda", precision="32-true", **options)
    assert together(on_gpu.engine()) == together(litlora.load(folder, **EXACT).engine())
    assert "because" not in capsys.readouterr().err  # Nothing fell back.


@pytest.mark.gpu
def test_a_graph_outlives_an_earlier_one(peft_adapters):
    llm = litlora.load(peft_adapters[1][0], accelerator="cuda", precision="32-true")
    earlier, later = llm.engine(), llm.engine()
    expected = together(earlier)
    assert together(later) == expected
    del earlier
    torch.cuda.empty_cache()
    assert together(later) == expected


@pytest.mark.gpu
def test_per_layer_embeddings_are_the_first_to_leave_a_full_gpu(tmp_path):
    folder, one_gpu = write_variant("gemma4", tmp_path), {"accelerator": "cuda", "devices": 1, "precision": "32-true"}
    llm = litlora.load(folder, **one_gpu, memory_limit=0.01)
    spare = (llm.device_map.cached_tokens - 255) * sum(block.cache_bytes_per_token for block in llm.model.blocks)
    llm = litlora.load(folder, **one_gpu, memory_limit=0.01 - spare / GIB)
    assert llm.model.layer_inputs.layer_embedding.weight.is_cpu and llm.model.head.weight.is_cuda
    assert {place.offload for place in llm.device_map.places.values()} == {None}
    few = {"prompts": [[5, 80, 13]], "limits": [3]}
    assert together(llm.engine(), **few) == together(litlora.load(folder, **EXACT).engine(), **few)
