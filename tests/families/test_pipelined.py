"""Every family, cut into three stages at each of its boundaries, against the whole model. One launch serves all."""

import contextlib
from dataclasses import replace

import pytest
import torch

from litlora.generation.engine import Engine
from litlora.model.adapted import AdaptedModel
from litlora.model.config import Dtypes, LoRAConfig
from litlora.parallel.devices import Devices
from litlora.parallel.fabric import Ranks
from litlora.parallel.fsdp import Sharding
from litlora.parallel.launch import launch
from litlora.parallel.pipeline import Pipeline
from litlora.parallel.shards import assign, initialise_adapters, load_frozen
from litlora.parallel.stage import Stage
from tests import tiny
from tests.families.variants import DECODERS
from tests.tiny import generate

LORA = LoRAConfig(tiny.BLOCK_PARTS, rank=4, alpha=5, dropout=0.2)


def answers_of(model):
    return generate(Engine(AdaptedModel.between_steps(model, cast=False), device=tiny.CPU), [[5, 9, 200], [7]], 3, ())


def errors_of_a_stage(folder, ranks):
    """The relative errors of this rank's gradients, the logits and the answers, for each way to cut the model."""
    whole, checkpoint = tiny.load_model(folder, LORA)
    batches = [tiny.one_batch(tiny.random_examples(lengths), (0, 1))[0] for lengths in ((21, 17), (9,))]
    asking = replace(batches[0], targets=None)
    sum(-whole(batch).sum() for batch in batches).backward()
    answers, layers, errors = answers_of(whole), len(whole.blocks), {}
    for first in range(1, layers - 1):
        model = checkpoint.empty_model(LORA, Dtypes())
        stage = Stage(model, Sharding("pipeline", 3, stages=(first, 1, layers - first - 1)), ranks)
        load_frozen(model, checkpoint, tiny.CPU)
        initialise_adapters(model, seed=0)
        assign(model, tiny.trained_values(whole))
        stage.connect(batches[1])
        pipeline = Pipeline(stage, lambda run, batch: (-run(batch).sum()).backward(), contextlib.nullcontext)
        pipeline.run([len(batch.tokens) for batch in batches], batches.__getitem__, contextlib.nullcontext())
        own = {name: p.grad for name, p in model.named_parameters() if p.requires_grad and not p.is_meta}
        errors[first, "gradients"] = tiny.relative_error(own, {name: whole.get_parameter(name).grad for name in own})
        with torch.no_grad():
            errors[first, "logits"] = tiny.relative_error({"": model(asking)}, {"": whole(asking)})
        errors[first, "answers"] = int(answers_of(model) != answers)
    return errors


def errors_by_rank(folders, report):
    ranks = Ranks(Devices("cpu", 3))
    return {family: ranks.gather(errors_of_a_stage(folder, ranks)) for family, folder in folders.items()}


@pytest.fixture(scope="module")
def errors(folders):
    return launch(errors_by_rank, {family: folders[family] for family in DECODERS}, 3, "cpu", lambda event: None)


@pytest.mark.slow
@pytest.mark.parametrize("family", DECODERS)
def test_a_pipeline_has_the_whole_models_gradients_and_answers(family, errors):
    for found in errors[family]:
        assert found and found == pytest.approx(dict.fromkeys(found, 0), abs=1e-5)
