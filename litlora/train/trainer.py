"""A rank's model and optimizer, and the passes over them."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from litlora.batch import Batch
from litlora.data.examples import Examples
from litlora.data.updates import Update
from litlora.model.generate import generate, greedy
from litlora.model.gpt import GPT
from litlora.model.transforms import compile_blocks, compile_glue, keep_compiled_code, recompute_blocks
from litlora.parallel.ranks import Ranks
from litlora.parallel.shards import initialise_adapters, load_frozen
from litlora.parallel.wrap import release_gathered, shard
from litlora.planner.plan import Plan
from litlora.train.graphs import GraphedPass
from litlora.train.job import Job
from litlora.train.optimizer import AdapterOptimizer


class Trainer:
    def __init__(self, model: GPT, job: Job, plan: Plan, ranks: Ranks) -> None:
        """Turn a model on the meta device into one that trains as planned."""
        self.model, self.job, self.plan, self.ranks = model, job, plan, ranks
        self.packing = plan.packing(job.options, model, job.train, ranks.device)
        if plan.grad_checkpoint:
            recompute_blocks(model)
        if plan.compile:
            keep_compiled_code()
            (compile_glue if plan.wrap_policy == "frozen_linear" else compile_blocks)(model)
        if ranks.mesh is not None and plan.wrap_policy != "none":
            shard(model, ranks.mesh, plan.wrap_policy)
        load_frozen(model, job.checkpoint, ranks.device)
        initialise_adapters(model, job.options.seed)
        self._forward = ranks.fabric.setup_module(model, move_to_device=False)
        self.optimizer = AdapterOptimizer(model, job.options, ranks)
        self.graphed_pass = GraphedPass(self._forward_backward, ranks.device) if plan.cuda_graphs else None

    def micro_batches(self, update: Update) -> list[Batch]:
        examples = self.job.train
        hand = self.packing.deal(examples, update.examples, self.ranks.count)[self.ranks.index]
        return [self.packing.pack(examples, entries, self.dropout_seed(update.step)) for entries in hand]

    def dropout_seed(self, step: int) -> tuple[int, int] | None:
        return (self.job.options.seed, step) if self.job.options.lora_dropout else None

    def accumulate(self, batch: Batch) -> None:
        (self.graphed_pass or self.eager_pass)(batch)

    def eager_pass(self, batch: Batch) -> None:
        self._forward_backward(batch.to(self.ranks.device))

    def _forward_backward(self, batch: Batch) -> None:
        loss = -self._forward(batch).sum()
        self.ranks.fabric.backward(loss * self.optimizer.loss_scale)
        self.optimizer.loss_sum.add_(loss.detach())

    def trial(self, run_pass: Callable[[Batch], None], batch: Batch) -> tuple[float, Tensor]:
        """The summed loss and the gradients of one pass, which leaves no trace."""
        run_pass(batch)
        outcome = self.optimizer.loss_sum.item(), self.optimizer.gradients.clone()
        self.optimizer.clear()
        return outcome

    @torch.no_grad()
    def mean_loss(self, examples: Examples, chosen: Sequence[int]) -> float:
        """Per trained token, over all ranks."""
        total = torch.zeros((), device=self.ranks.device)
        for entries in self.packing.deal(examples, chosen, self.ranks.count)[self.ranks.index]:
            total -= self._forward(self.packing.pack(examples, entries).to(self.ranks.device)).sum()
        release_gathered(self.model)
        return self.ranks.sum_(total).item() / sum(np.count_nonzero(examples.trained[examples.span(e)]) for e in chosen)

    def answer(self, prompt: Sequence[int], max_new_tokens: int) -> list[int]:
        """Every rank generates, since each pass gathers from all, and follows rank 0 so that all stop together."""
        stop_ids = self.job.tokenizer.stop_ids
        with torch.compiler.set_stance("force_eager"):  # A few tokens don't repay a compile for their shapes.
            tokens = generate(self.model, prompt, max_new_tokens, stop_ids, lambda z: self.ranks.gather(greedy(z))[0])
        release_gathered(self.model)
        return tokens
