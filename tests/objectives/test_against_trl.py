"""Each objective's loss and gradients, against TRL's trainers on the same tokens."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from litlora.data.batches import global_batches
from litlora.parallel.fabric import Ranks
from litlora.train.callbacks import UserFunctions
from litlora.train.run import Run
from litlora.train.setup import set_up
from tests.families.peft_oracle import assert_gradients_equal, exported_to_peft
from tests.objectives.cases import CASES, low_ids, options_of
from tests.runs import job_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def our_step(options, folder, stack):
    """With B away from zero, so that the model differs from its reference."""
    functions = UserFunctions()
    job = stack.enter_context(job_of(options, folder, functions))
    trainer = set_up(job, Ranks(job.devices), lambda event: None)
    with torch.no_grad():
        generator = torch.Generator().manual_seed(5)
        for name, parameter in trainer.optimizer.trained.items():
            parameter.add_(0.2 * torch.randn(parameter.shape, generator=generator) * name.endswith("lora_b"))
    trainer.optimizer.keep_cast_adapters(True)
    sampled, generate = [], trainer.generate
    trainer.generate = lambda *arguments: sampled.extend(generate(*arguments)) or sampled
    source = Run(job, trainer, stack, functions.serving(lambda event: None))._source
    batch = source.complete(next(global_batches(job.train, job.options.train, 0)))
    for micro_batch in trainer.micro_batches(batch):
        trainer.accumulate(micro_batch)
    count = trainer.objective.count(batch)
    figures = trainer.objective.means(trainer.optimizer.figures.tolist(), count)
    gradients = {name: parameter.grad / count for name, parameter in trainer.optimizer.trained.items()}
    return SimpleNamespace(job=job, model=trainer.model, batch=batch, sampled=sampled), figures, gradients


def prompts_and_answers(step):
    examples = step.job.train
    split = (np.split(examples.tokens[examples.span(i)], [examples.answer_starts[i]]) for i in step.batch.examples)
    return [(prompt.tolist(), answer.tolist()) for prompt, answer in split]


def new_trainer(kind, config, model, step, rows, **settings):
    from datasets import Dataset
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(step.job.options.checkpoint_dir, pad_token="<|start|>")
    more = {"reward_funcs": settings.pop("reward_funcs")} if "reward_funcs" in settings else {}
    settings = {"bf16": False, "use_cpu": True, "gradient_checkpointing": False, "report_to": "none"} | settings
    arguments = config(output_dir=str(step.job.out_dir / "trl"), **settings)
    data = Dataset.from_list(rows)
    trainer = kind(model=model, args=arguments, train_dataset=data, processing_class=tokenizer, **more)
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    return trainer


def dpo_loss(model, step, rows):
    from trl import DPOConfig, DPOTrainer

    settings, sides = step.job.options.objective, prompts_and_answers(step)
    weights = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, settings.sft_weight]}
    trainer = new_trainer(DPOTrainer, DPOConfig, model, step, rows, beta=settings.beta, **weights)
    both = zip(sides[::2], sides[1::2], strict=True)
    batch = [{"prompt_ids": prompt, "chosen_ids": good, "rejected_ids": bad} for (prompt, good), (_, bad) in both]
    return without_copied_reference(trainer).compute_loss(model, trainer.data_collator(batch))


def without_copied_reference(trainer):
    """TRL takes an adapter that it is given for the reference. Here that is the base model."""
    if "ref" in trainer.model.peft_config:
        trainer.model.delete_adapter("ref")
    return trainer


def kto_loss(model, step, rows):
    from trl import KTOConfig, KTOTrainer

    trainer, sides = (
        new_trainer(KTOTrainer, KTOConfig, model, step, rows, undesirable_weight=1.5),
        prompts_and_answers(step),
    )
    labels = step.job.train.values[step.batch.examples].astype(bool).tolist()
    batch = [
        {"prompt_ids": prompt, "completion_ids": answer, "KL_completion_ids": sides[i - 1][1], "label": labels[i]}
        for i, (prompt, answer) in enumerate(sides)
    ]
    loss = without_copied_reference(trainer).compute_loss(model, trainer.data_collator(batch))
    assert len(set(labels)) == 2 and trainer._metrics["train"]["kl"][0] > 0
    return loss


def reference_free_loss(trainer, model, step):
    batch, sides = {}, prompts_and_answers(step)
    for name, own in (("chosen", sides[::2]), ("rejected", sides[1::2])):
        parts = {
            ("input_ids", 0): [prompt + answer for prompt, answer in own],
            ("attention_mask", 0): [[1] * len(prompt + answer) for prompt, answer in own],
            ("labels", -100): [[-100] * len(prompt) + answer for prompt, answer in own],
        }
        for (part, padding), rows in parts.items():
            batch[f"{name}_{part}"] = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, padding)
    return trainer.compute_loss(model, batch)


def simpo_loss(model, step, rows):
    from trl.experimental.cpo import CPOConfig, CPOTrainer

    trainer = new_trainer(CPOTrainer, CPOConfig, model, step, rows, loss_type="simpo", cpo_alpha=0.0, beta=2.0)
    return reference_free_loss(trainer, model, step)


def orpo_loss(model, step, rows):
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    return reference_free_loss(new_trainer(ORPOTrainer, ORPOConfig, model, step, rows), model, step)


def grpo_loss(model, step, rows):
    """TRL gets our samples, and finds their rewards and advantages itself."""
    from trl import GRPOConfig, GRPOTrainer

    settings = {"beta": step.job.options.objective.beta, "num_generations": 3, "per_device_train_batch_size": 12}
    trainer = new_trainer(GRPOTrainer, GRPOConfig, model, step, rows, reward_funcs=[low_ids], **settings)
    trainer._generate_single_turn = lambda *_, **__: (step.sampled, None, None)
    chosen = [rows[example] for example in step.batch.examples for _ in range(3)]
    asked = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in chosen]
    batch = without_copied_reference(trainer)._generate_and_score_completions(asked)
    assert 0 < batch["advantages"].count_nonzero() < 12
    return trainer.compute_loss(model, batch)


@pytest.mark.parametrize("case", CASES)
def test_loss_and_gradients_equal_trls(case, tied_llama, tmp_path):
    options = options_of(case, tied_llama, held_out=0) | {"train.micro_batch_size": 3}
    with contextlib.ExitStack() as stack:
        step, figures, gradients = our_step(options, tmp_path / "run", stack)
        model = exported_to_peft(step.model, step.job.checkpoint, tmp_path)
        loss = globals()[f"{case.split()[0]}_loss"](model, step, options["data.path"])
    loss.backward()
    assert figures["loss"] == pytest.approx(loss.item(), rel=2e-5, abs=1e-6)
    assert_gradients_equal(step.model, step.job.checkpoint, gradients, model)
