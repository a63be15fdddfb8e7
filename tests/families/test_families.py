"""Every family and variant against Transformers and PEFT."""

import contextlib
import pickle
import shutil
from dataclasses import replace

import pytest
import torch

from litlora.families import FAMILIES
from litlora.model.config import DeltaNetConfig, Dtypes, LoRAConfig
from litlora.model.transforms import ActivationCheckpointing, ActivationPolicy
from litlora.parallel.devices import Devices
from litlora.parallel.fabric import Ranks
from litlora.parallel.fsdp import Sharding, shard
from litlora.parallel.launch import launch
from litlora.parallel.pipeline import Pipeline
from litlora.parallel.shards import assign, full_tensor, load_frozen
from litlora.parallel.stage import Stage
from tests import oracles, tiny
from tests.families.peft_oracle import assert_gradients_equal, exported_to_peft
from tests.families.variants import DECODERS, VARIANTS, spell_as_transformers_4

EVERYTHING = LoRAConfig(tiny.BLOCK_PARTS | {"head"}, rank=4, alpha=5)
POLICIES = ("block", "ignored_states", "frozen_linear", "pipeline")


def examples_for(model):
    """Past every window, and where there is a recurrence, past a chunk of its scan before and after the fork."""
    if any(isinstance(mixer, DeltaNetConfig) for mixer in model.config.mixers):
        return tiny.random_examples((140, 5, 23, 75, 70), shared=67)
    return tiny.random_examples()


def packed(model):
    return tiny.one_batch(examples_for(model), share_prefixes=not model.config.depends_on_length)


def outcome(model):
    """Each target's log-probability, and the gradients of their negated sum."""
    log_probs = model(packed(model)[0])
    (-log_probs.sum()).backward()
    return log_probs.detach(), {name: full_tensor(p.grad) for name, p in model.named_parameters() if p.requires_grad}


def pipelined_outcome(model, stage, ranks):
    batch = packed(model)[0]
    stage.connect(batch)
    pipeline = Pipeline(stage, lambda forward, batch: (-forward(batch).sum()).backward(), contextlib.nullcontext)
    pipeline.run([len(batch.tokens)], lambda index: batch, contextlib.nullcontext())
    first, last = ranks.gather({name: p.grad for name, p in model.named_parameters() if p.grad is not None})
    return model(batch), first | last


def outcomes_on_two_ranks(cases, report):
    """Sharded, both ranks get the whole batch, so the mean of their gradients is that of either."""
    ranks, outcomes = Ranks(Devices("cpu", 2)), {}
    mesh = ranks.mesh(2)
    for name, (folder, policy, recomputed) in cases.items():
        unsharded, checkpoint = tiny.load_model(folder, EVERYTHING)
        model, stage = checkpoint.empty_model(EVERYTHING, Dtypes()), None
        ActivationCheckpointing(model, tiny.CPU, ActivationPolicy(recomputed))
        if policy == "pipeline":  # For Gemma 4, between the blocks that make keys and those that share them
            stage = Stage(model, Sharding(policy, 2, stages=(model.config.layers - 2, 2)), ranks)
        else:
            shard(model, mesh, Sharding(policy, 2))
        load_frozen(model, checkpoint, tiny.CPU)
        assign(model, tiny.trained_values(unsharded))
        outcomes[name] = outcome(model) if stage is None else pipelined_outcome(model, stage, ranks)
    return pickle.dumps(outcomes)  # A connection would send tensors as handles to this process's memory.


@pytest.fixture(scope="module")
def on_two_ranks(folders, request):
    """The selected rows, in one group of ranks. A decoder's first row runs under every policy, others under one each.

    Every other case has activation checkpointing.
    """
    selected = {
        item.callspec.params["variant"] for item in request.session.items if "on_two_ranks" in item.fixturenames
    }
    cases = {
        (name, policy): (folders[name], policy, 9 * ((index + turn) % 2))
        for index, name in enumerate(VARIANTS)
        if name in selected
        for turn, policy in enumerate(POLICIES if name in DECODERS else [POLICIES[index % 4]])
    }
    return pickle.loads(launch(outcomes_on_two_ranks, cases, 2, "cpu", lambda event: None))


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_token_equals_transformers_and_gradients_equal_peft(variant, folders, on_two_ranks, tmp_path):
    model, checkpoint = tiny.load_model(folders[variant], EVERYTHING)
    examples, (batch, order) = examples_for(model), packed(model)
    assert model.config.depends_on_length or batch.key_index is not None
    oracle, pieces = exported_to_peft(model, checkpoint, tmp_path), {}
    for example in sorted(order, key=examples.lengths.__getitem__):  # Its dynamic RoPE remembers the longest text.
        logits, targets = oracles.logits_and_targets(oracle, examples, [example])
        torch.nn.functional.cross_entropy(logits, targets, reduction="sum").backward()
        pieces[example] = logits.detach()
    logits = torch.cat([pieces[example] for example in order])
    expected = logits.log_softmax(1).gather(1, batch.targets[:, None])[:, 0]

    two_ranks = [result for (name, _), result in on_two_ranks.items() if name == variant]
    for log_probs, gradients in (outcome(model), *two_ranks):
        torch.testing.assert_close(log_probs, expected, atol=1e-4, rtol=1e-5)
        assert_gradients_equal(model, checkpoint, gradients, oracle)

    older = spell_as_transformers_4(shutil.copytree(folders[variant], tmp_path / "older"))
    with torch.no_grad():
        for each in (model, tiny.load_model(older, EVERYTHING)[0]):
            torch.testing.assert_close(each(replace(batch, targets=None)), logits, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_missing_keys_take_the_defaults_of_transformers(model_type):
    from transformers import AutoConfig

    family = FAMILIES[model_type]
    assert family.gpt_config({}) == family.gpt_config(AutoConfig.for_model(model_type).to_dict())


@pytest.mark.parametrize("model_type", ["gpt2", "falcon", "gpt_neox"])
def test_llamas_keys_do_not_change_a_family_that_lacks_them(model_type):
    family, stray = FAMILIES[model_type], {"num_key_value_heads": 2, "head_dim": 6, "rms_norm_eps": 0.5}
    stray |= {} if model_type == "gpt_neox" else {"intermediate_size": 5, "hidden_act": "silu"}
    assert family.gpt_config(stray) == family.gpt_config({})


def test_every_family_has_a_row():
    assert FAMILIES.keys() <= VARIANTS.keys()
