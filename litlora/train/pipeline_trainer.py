"""The `Trainer` of one stage of a pipeline, which takes a step's micro-batches together and not one by one."""

import contextlib
import functools
from collections.abc import Callable, Sequence

from torch import Tensor, nn

from litlora.batch import Batch
from litlora.data.batches import Packing
from litlora.model.gpt import GPT
from litlora.parallel.pipeline import Pipeline
from litlora.parallel.stage import Stage
from litlora.planner.plan import Plan
from litlora.train.optimizer import AdapterOptimizer
from litlora.train.trainer import MicroBatch, Trainer

_UNTIMED = contextlib.nullcontext()


def trainer_class(plan: Plan) -> type[Trainer]:
    return PipelineTrainer if plan.stages else Trainer


class PipelineTrainer(Trainer):
    def _set_up(self, parallelize: Callable[[GPT], GPT]) -> tuple[nn.Module, AdapterOptimizer]:
        self._stage = stage = Stage(self.model, self.plan.sharding, self.ranks)
        model = parallelize(self.model)  # Not through Fabric, which would allocate what the other stages hold
        stage.connect(Packing(0).pack(self.inputs.train, [], self._dropout_seed(0)).to(self.ranks.device))
        return model, self._new_optimizer(stage)

    @functools.cached_property
    def _pipeline(self) -> Pipeline:
        return Pipeline(self._stage, self._forward_backward, self.optimizer.accumulating)

    def accumulate_together(
        self, micro_batches: Sequence[MicroBatch], waiting: contextlib.AbstractContextManager = _UNTIMED
    ) -> None:
        """Run them through the pipeline's schedule, by CUDA graphs if all of them fit one."""
        if all(map(self.fits_a_graph, micro_batches)):
            self.capture(micro_batches)
            batches = [one.batch for one in micro_batches]
            self._pipeline.run([len(batch.tokens) for batch in batches], batches.__getitem__, waiting, graphed=True)
        else:
            self._release_graphs()  # At once, since the shorter micro-batches then need their memory too.
            self._run_eagerly(micro_batches, waiting)

    def accumulate(self, micro_batch: MicroBatch) -> None:
        self.accumulate_together([micro_batch])

    def accumulate_eagerly(self, micro_batch: MicroBatch) -> None:
        self._run_eagerly([micro_batch], _UNTIMED)

    def _run_eagerly(self, micro_batches: Sequence[MicroBatch], waiting: contextlib.AbstractContextManager) -> None:
        tokens = [len(one.batch.tokens) for one in micro_batches]
        self._pipeline.run(tokens, lambda index: self._to_device(micro_batches[index]), waiting)

    def capture(self, micro_batches: Sequence[MicroBatch]) -> None:
        self._set_checkpointing(self._largest)
        self._pipeline.capture([one.batch for one in micro_batches], self._largest.batch)

    @functools.cached_property
    def _largest(self) -> MicroBatch:
        return self.empty_micro_batch(-1)

    def _release_graphs(self) -> None:
        self._pipeline.release_graphs()

    def _forward_only(self, batch: Batch) -> Tensor | None:
        """Only the last stage gets a result."""
        return self._stage.forward_only(batch)

    def _agree(self, tokens: list[int]) -> list[int]:
        return self._stage.agree(tokens)
