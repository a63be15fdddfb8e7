"""Switching a training model's adapters, as a reference model needs."""

from dataclasses import replace

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

from litlora.checkpoint.folder import Checkpoint
from litlora.model.adapted import AdaptedModel
from litlora.model.config import Dtypes, LoRAConfig
from litlora.model.transforms import ActivationCheckpointing, compile_blocks
from litlora.parallel.fsdp import Sharding, reshard, shard
from litlora.parallel.shards import assign, initialise_adapters, load_frozen, local
from tests import tiny
from tests.families.variants import write_variant

DORA = LoRAConfig(frozenset({"query", "value", "down", "head"}), rank=2, dropout=0.5, dora=True)


def check_switching(model, plain, adapted):
    """`plain` and `adapted` are other models, which compute what this one does with its adapter off and on."""
    batch = tiny.one_batch(tiny.random_examples())[0]
    with torch.no_grad():
        expected = [plain(batch), adapted(batch)]
    switched = [AdaptedModel.without_adapter(model), AdaptedModel.frozen_copy(model)]
    for parameter in (p for p in model.parameters() if p.requires_grad):
        local(parameter).add_(0.05)
    before = tiny.adapter_gradients(model, batch)[0]
    with_dropout = replace(batch, dropout_keys=torch.arange(len(batch.tokens)))
    for _ in range(2):
        torch.testing.assert_close([each(with_dropout) for each in switched], expected, atol=1e-4, rtol=1e-4)
        reshard(model)
    after, gradients = tiny.adapter_gradients(model, batch)
    assert after == before != -expected[1].sum() and all(each is not None for each in gradients.values())


@pytest.mark.parametrize(
    ("variant", "lora"),
    [("phi3", DORA), ("qwen3_moe", LoRAConfig(tiny.BLOCK_PARTS, rank=2, first_layer=1)), ("llama", DORA)],
)
def test_the_adapter_is_switched_off_and_to_a_frozen_copy(variant, lora, tmp_path):
    folder = write_variant(variant, tmp_path)
    model, plain, adapted = (tiny.load_model(folder, each)[0] for each in (lora, LoRAConfig(), lora))
    check_switching(model, plain, adapted)


@pytest.mark.slow
def test_a_compiled_model_is_switched(tied_llama, monkeypatch):
    """Dynamo's tracing and guards are what a switch could get past, so no kernels are generated."""
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, options, **settings: compile(f, backend="eager", **settings))
    model, plain, adapted = (tiny.load_model(tied_llama, each)[0] for each in (DORA, LoRAConfig(), DORA))
    compile_blocks(model)
    ActivationCheckpointing(model, tiny.CPU)
    check_switching(model, plain, adapted)


def _sharded_rank(rank, folder, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    plain, adapted = (tiny.load_model(folder, each)[0] for each in (LoRAConfig(), DORA))
    checkpoint = Checkpoint.open(str(folder)).with_weights()
    for policy in ("block", "frozen_linear"):
        model = checkpoint.empty_model(DORA, Dtypes())
        shard(model, init_device_mesh("cpu", (2,)), Sharding(policy, 2))
        load_frozen(model, checkpoint, tiny.CPU)
        initialise_adapters(model, 0)
        assign(model, {name: p.detach() for name, p in adapted.named_parameters() if p.requires_grad})
        check_switching(model, plain, adapted)


@pytest.mark.slow
def test_a_sharded_model_is_switched(untied_qwen, tmp_path):
    torch.multiprocessing.start_processes(_sharded_rank, (untied_qwen, tmp_path / "store"), 2, start_method="fork")


def test_full_fine_tuning_has_no_adapter_to_switch(tied_llama):
    with pytest.raises(ValueError, match="no adapter"):
        AdaptedModel.without_adapter(tiny.load_model(tied_llama, LoRAConfig(every_weight=True))[0])
