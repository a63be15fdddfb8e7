"""Making something happen at a chosen point of a run."""

from litlora.train.trainer import Trainer


def during_step(step, action, set_attribute=setattr, rank=None):
    """On one rank or on all, as the step begins."""
    micro_batches = Trainer.micro_batches

    def wrapped(self, global_batch):
        if global_batch.step == step and rank in (None, self.ranks.index):
            action()
        return micro_batches(self, global_batch)

    set_attribute(Trainer, "micro_batches", wrapped)


def during_validation(number, action, set_attribute=setattr):
    evaluate, calls = Trainer.evaluate, []

    def wrapped(self, *arguments):
        calls.append(None)
        if len(calls) == number:
            action()
        return evaluate(self, *arguments)

    set_attribute(Trainer, "evaluate", wrapped)
