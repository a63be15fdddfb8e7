"""One rank of a run, with no other ranks and no weights to read. Only its memory means anything."""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.nn.functional import embedding

from benchmarks.stepping import lone_rank
from litlora.checkpoint.folder import Checkpoint
from litlora.data.batches import global_batches
from litlora.data.examples import Examples
from litlora.model import offloading as offload
from litlora.model.gpt import GPT
from litlora.ops import log_probs
from litlora.ops import quantised_matmul as packed_matmul
from litlora.options.run import FinetuneOptions
from litlora.parallel.devices import Devices, release_memory
from litlora.parallel.shards import allocate, local
from litlora.planner.hardware import GIB, Hardware
from litlora.planner.inputs import PlanInputs
from litlora.planner.memory import CUBLAS_BYTES
from litlora.planner.plan import Plan
from litlora.planner.tracing import FusedNorm, LiveBytes
from litlora.quant.format import named_format
from litlora.train.loop import forward_backward
from litlora.train.memory import configure_allocator
from litlora.train.pipeline_trainer import trainer_class


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    peak_bytes: int
    reserved_bytes: int | None  # Only a GPU has an allocator to ask


def simulate(options: FinetuneOptions, examples: Examples, on_gpu: bool) -> Outcome:
    """The largest micro-batch and the optimizer's step, planned for CUDA. Without a GPU, fake tensors are counted."""
    devices, device = Devices("cuda", int(options.devices)), torch.device("cuda:0" if on_gpu else "cpu")
    release_memory()  # What an earlier case left would count towards this one's peak.
    with contextlib.ExitStack() as stack:
        request = PlanInputs(options, Checkpoint.open(options.checkpoint_dir), examples)
        precision = options.precision or "bf16-true"
        hardware = Hardware.described(devices, request.empty_model(precision), (options.memory_limit or 80) * GIB)
        planner = request.fitting_planner(precision, hardware)
        plan, ranks = planner.plan(), stack.enter_context(lone_rank(device.type, devices.count))
        model = request.empty_model(precision)
        stack.enter_context(mock.patch.object(PlanInputs, "empty_model", return_value=model))
        counter = stack.enter_context(configure_allocator(options.memory_limit, device) if on_gpu else _fake_gpu())
        if not on_gpu:
            _make_fake(model)
        load = functools.partial(_fill_with_zeros, device=device) if on_gpu else lambda _: None
        trainer, global_batch = (
            trainer_class(plan)(request, planner, plan, ranks, load, forward_backward),
            next(global_batches(examples, options.train, 0)),
        )
        torch.cuda.reset_peak_memory_stats() if on_gpu else counter.timeline.clear()
        trainer.accumulate_eagerly(max(trainer.micro_batches(global_batch), key=lambda one: one.size))
        trainer.optimizer.step(global_batch.trained_tokens, 1e-4)
        if on_gpu:
            return Outcome(plan, torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())
        return Outcome(plan, max(counter.timeline) + CUBLAS_BYTES, None)


def _fill_with_zeros(model: GPT, device: torch.device) -> None:
    """Quantised weights hold indices into their tables, which stale memory would send out of bounds."""
    allocate(model, device)
    for tensor in (*model.parameters(), *model.buffers()):
        local(tensor).zero_()


def _make_fake(model: torch.nn.Module) -> None:
    """Before sharding, because torch can't move fake parameters from the meta device afterwards."""
    for module in model.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            fake = torch.empty(tensor.shape, dtype=tensor.dtype)
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            setattr(module, name, torch.nn.Parameter(fake, tensor.requires_grad) if is_parameter else fake)


class _DeviceBytes(LiveBytes):
    """Also counts what the kernels take inside an op, and the storages that FSDP empties and fills."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # It comes back as ops on the local tensors.
        result = super().__torch_dispatch__(op, types, args, kwargs)
        self.timeline[-1] += _inside(op.name(), args)
        return result

    def count(self, op: Any, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        # Autograd adds up a tensor's gradients in place, except under a dispatch mode such as this one.
        summing = op is torch.ops.aten.add.Tensor and not torch.is_grad_enabled() and len(inputs) == 2
        if summing and torch._C._current_graph_task_id() != -1 and inputs[0].nbytes == inputs[1].nbytes > GIB / 4:
            self.resize(id(inputs[0].untyped_storage()), 0)
        super().count(op, inputs, [tensor for tensor in outputs if not tensor.is_meta])


def _inside(op: str, args: Any) -> int:
    if op == "aten::_flash_attention_backward":  # q's gradient in float32, and those of k and v for every head
        q, k = args[1:3]
        return 4 * q.numel() + (2 * len(k) * math.prod(q.shape[1:]) * q.itemsize if k.shape[1] < q.shape[1] else 0)
    if op in ("litlora::forward_product", "litlora::backward_product") and args[4] not in ("exact", "int8", "fp8"):
        return packed_matmul.workspace_bytes(named_format(args[4]), len(args[1]), args[0].dtype, "cuda")
    return 0


@contextlib.contextmanager
def _fake_gpu() -> Iterator[LiveBytes]:
    """Fake CPU tensors, with the kernels and sizes that CUDA would get."""
    counter, resize, host_tensor = _DeviceBytes(), torch.UntypedStorage.resize_, offload.host_tensor

    def counted_resize(storage: torch.UntypedStorage, size: int) -> Any:
        if id(storage) in counter.sizes:
            counter.resize(id(storage), size)
        return resize(storage, size)

    def uncounted(*arguments: Any) -> torch.Tensor:
        tensor = host_tensor(*arguments)
        counter.resize(id(tensor.untyped_storage()), 0)
        return tensor

    with (
        mock.patch.object(torch.UntypedStorage, "resize_", counted_resize),
        mock.patch.object(offload, "host_tensor", uncounted),
        mock.patch("litlora.ops.attention.uses", lambda name, *_: name == "flash_attention"),
        mock.patch.object(log_probs, "_CPU_CHUNK_BYTES", log_probs._GPU_CHUNK_BYTES),
        mock.patch.object(log_probs, "softmax_gradient_", lambda logits, *_: logits[:, 0].float()),
        mock.patch("litlora.ops.log_probs.softmax_gradient_", lambda logits, *_: logits[:, 0].float()),
        mock.patch("litlora.ops.log_probs._CPU_TILE_ROWS", 2**30),
        mock.patch("torch.nn.functional.embedding", lambda *given, sparse=False: embedding(*given)),
        mock.patch("torch.nn.functional.rms_norm", lambda x, *_: FusedNorm.apply(x)),
        FakeTensorMode(allow_non_fake_inputs=True),
        counter,
    ):
        yield counter
