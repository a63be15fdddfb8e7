"""One rank's peak memory, for any sharding, activation checkpointing and number of tokens."""

import functools
import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import torch

from litlora.model.config import AttentionConfig, MixerConfig
from litlora.model.fast_path_checks.kernels import attention_kernel
from litlora.model.gpt import GPT
from litlora.model.lora import linear_layers
from litlora.model.transforms import ActivationPolicy
from litlora.ops.log_probs import chunk_rows, trained_chunk_rows
from litlora.options.run import OptimizerName
from litlora.parallel.fsdp import Sharding
from litlora.planner.hardware import GIB, Hardware
from litlora.planner.sharding_memory import TRAINED_COPIES, ShardingBytes, ShardingCounter, pinned_bytes
from litlora.planner.tracing import BlockTrace, trace_blocks

CUBLAS_BYTES = 64 * 2**20  # A workspace each for the forward and the backward thread, at Hopper's size
_MARGIN, _CPU_MARGIN = 0.01, 0.04  # Of the peak
_TRANSIENT_MARGIN = 0.12  # Of what each micro-batch allocates and frees
_MOST_CHECKPOINT_BYTES = 2 * GIB  # That saving a checkpoint holds in CPU memory
_USABLE_HOST_SHARE = 0.8
_BATCH_BYTES_PER_TOKEN = 48
_SCORES_PER_KEY = 4 * 128  # And head: `tiled_attention` holds about four tiles of queries at once
# Beyond its tensors, a process grows by the kernels that it loads (by the dtype's size) or compiles, and by
# fragmentation of its heap.
_CPU_KERNEL_BYTES, _CPU_COMPILER_BYTES, _CPU_FRAGMENTATION = {4: 30 * 2**20, 2: 230 * 2**20}, 100 * 2**20, 0.3
_MOST_TEMPORARIES_IN_HEAP = 256 * 2**20  # Tensors of over 32 MiB are mapped one by one, and leave no gaps.
_GLOO_HEAP_BYTES = 128 * 2**20
_SPECTRAL_COPIES, _SPECTRAL_GROUP_BYTES = 8, 64 * 2**20  # That optimizer's workspace, for one group of adapters


@dataclass(frozen=True)
class Breakdown:
    """A rank's memory at its peak. `summary.json` stores these fields."""

    weights_gib: float  # Frozen
    adapters_and_optimizer_gib: float  # All that is trained, with its gradient
    activations_gib: float
    buffers_gib: float  # All-gathered and dequantised weights, the libraries' own, and what was in use before

    @property
    def total_gib(self) -> float:
        return self.weights_gib + self.adapters_and_optimizer_gib + self.activations_gib + self.buffers_gib


class _Kind(NamedTuple):
    """A kind of block, with what its attention kernel needs beyond the trace."""

    trace: BlockTrace
    saved_per_token: int = 0
    workspace_per_token: int = 0
    workspace_per_graphed_query: int = 0


class MemoryModel:
    """`model` is unsharded, on the meta device, and stays so. Sizes are in bytes, unless their name says GiB.

    Without a pipeline, every rank is stage 0. `graphed_queries` is the longest segment times their number, in a
    micro-batch that is padded for a CUDA graph.
    """

    def __init__(self, model: GPT, hardware: Hardware, compiled: bool, longest: int, optimizer: OptimizerName) -> None:
        self._model, self._hardware, self._compiled = model, hardware, compiled
        self.traces = trace_blocks(model, hardware.device_type)
        self._kinds = [
            _Kind(trace, *_attention_bytes(block.mixer, model, hardware, longest))
            for trace, block in zip(self.traces, model.config.blocks, strict=True)
        ]
        self.residual_bytes = model.config.residual_width * model.dtypes.residual.itemsize
        self.carry_bytes = functools.cache(self._carry_bytes)
        # The angles of RoPE, and what is carried beside the residual stream, with its gradient
        carried = {
            name: shape for index in range(len(model.blocks)) for name, shape in model.block(index).reads.items()
        }
        self._bytes_per_token = _BATCH_BYTES_PER_TOKEN + sum(8 * cast(int, angles.head_size) for angles in model.angles)
        self._bytes_per_token += 2 * sum(map(math.prod, carried.values())) * model.dtypes.weights.itemsize
        if model.lora.every_weight:  # Each weight is cast as it is used.
            largest = max(layer.weight.numel() for layer in linear_layers(model.blocks))
            self._matmul_workspace = largest * model.dtypes.weights.itemsize
        else:  # For dequantising
            self._matmul_workspace = max(layer.workspace_bytes(hardware.device_type) for layer in linear_layers(model))
        trained = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
        self._checkpoint_bytes = min(_MOST_CHECKPOINT_BYTES, (TRAINED_COPIES - 1) * trained)
        adapters = [layer.lora_a.nbytes + layer.lora_b.nbytes for layer in model.adapted_layers().values()]
        group = min(trained, max([_SPECTRAL_GROUP_BYTES, sum(adapters) // 16, *adapters]))
        self.spectral = spectral = optimizer == "spectral"
        self.optimizer_workspace = spectral * _SPECTRAL_COPIES * group
        counter = ShardingCounter(model, hardware.ranks, hardware.device_type, spectral)
        self._sharding_bytes = functools.cache(counter.of)
        self._saved_so_far = functools.cache(self._sum_saved)
        self._running = functools.cache(self._running_block_bytes)

    def sharding_bytes(self, sharding: Sharding, stage: int = 0) -> ShardingBytes:
        return self._sharding_bytes(sharding, stage)

    def own_blocks(self, sharding: Sharding, stage: int = 0) -> range:
        return sharding.blocks_of(stage) if sharding.stages else range(len(self._kinds))

    def trained_blocks(self, sharding: Sharding, stage: int = 0) -> range:
        """Those that the backward pass goes through, and that an `ActivationPolicy` counts."""
        own = self.own_blocks(sharding, stage)
        return own[max(0, self._model.lora.backward_from - own.start) :]

    def peak(
        self, sharding: Sharding, policy: ActivationPolicy, tokens: int, graphed_queries: int = 0, stage: int = 0
    ) -> Breakdown:
        """At the worst moment of a step whose micro-batches are all like this."""
        running, waiting = self._peak(sharding, policy, tokens, graphed_queries, stage)
        return replace(running, activations_gib=running.activations_gib + waiting)

    def needed_gib(
        self, sharding: Sharding, policy: ActivationPolicy, tokens: int, graphed_queries: int = 0, stage: int = 0
    ) -> float:
        """The peak, with room for fragmentation and the prediction's error."""
        return sum(self.running_and_waiting_gib(sharding, policy, tokens, graphed_queries, stage))

    def running_and_waiting_gib(
        self, sharding: Sharding, policy: ActivationPolicy, tokens: int, graphed_queries: int = 0, stage: int = 0
    ) -> tuple[float, float]:
        """The need with one micro-batch, and what the others in a pipeline add until their backward pass."""
        if not self.host_holds(sharding, policy, tokens, stage):
            return math.inf, 0.0
        peak, waiting = self._peak(sharding, policy, tokens, graphed_queries, stage)
        on_cpu = self._hardware.device_type == "cpu"
        margin = 1 + _MARGIN + on_cpu * _CPU_MARGIN
        steady = self._hardware.used_bytes + self._sharding_bytes(sharding, stage).resident
        transient = peak.activations_gib + peak.buffers_gib - steady / GIB
        needed = margin * peak.total_gib + _TRANSIENT_MARGIN * transient + on_cpu * self._checkpoint_bytes / GIB
        return needed, (margin + _TRANSIENT_MARGIN) * waiting

    def without_gradients(self, tokens: int) -> float:
        """The activations of a forward pass alone, as in validation."""
        return max(self._head_bytes(tokens), *(trace.forward.at(tokens) for trace in set(self.traces)))

    def host_bytes(self, sharding: Sharding, policy: ActivationPolicy, tokens: int, stage: int = 0) -> float:
        """What is offloaded to the CPU."""
        inputs = policy.offloaded_blocks * (sharding.stage_count - stage) * pinned_bytes(self.residual_bytes * tokens)
        return self._sharding_bytes(sharding, stage).on_host + inputs

    def host_holds(self, sharding: Sharding, policy: ActivationPolicy, tokens: int, stage: int = 0) -> bool:
        return self.host_bytes(sharding, policy, tokens, stage) <= _USABLE_HOST_SHARE * self._hardware.host_bytes

    def traffic_bytes(
        self, sharding: Sharding, policy: ActivationPolicy, micro_batches: float, tokens: float, stage: int = 0
    ) -> float:
        """What a rank receives from the others in a step, in which its replica has so many tokens."""
        weights, own = self._sharding_bytes(sharding, stage), self.own_blocks(sharding, stage)
        each = weights.gathered(policy, first=False).received + weights.reduce_scattered + weights.between_replicas
        activations = self.carry_bytes(own.start) if own.start else 0
        gradients = self.carry_bytes(own.stop) if self._model.lora.backward_from < own.stop < len(self._kinds) else 0
        once = weights.all_gathers_per_step.received + weights.all_reduced
        return micro_batches * each + tokens * (activations + gradients) + once

    def _carry_bytes(self, block: int) -> int:
        """A token's, on entering this block."""
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self._model.carry_shapes(block).values())

    def _peak(
        self, sharding: Sharding, policy: ActivationPolicy, tokens: int, graphed_queries: int, stage: int
    ) -> tuple[Breakdown, float]:
        """With one micro-batch, and the GiB of a pipeline's others."""
        weights, hidden = self._sharding_bytes(sharding, stage), self.residual_bytes * tokens
        own, trained = self.own_blocks(sharding, stage), self.trained_blocks(sharding, stage)
        checkpointed, workspace = policy.recomputed_blocks, self._matmul_workspace

        # What the forward pass saves for the backward pass. A checkpointed block saves only its input.
        so_far = self._saved_so_far(tokens, self._compiled and not sharding.hooks_linear_layers)
        inputs = (checkpointed - policy.offloaded_blocks) * hidden
        saved = inputs + so_far[trained.stop] - so_far[min(trained.stop, trained.start + checkpointed)]
        last_block = so_far[own.stop] - so_far[own.stop - 1] if checkpointed < len(trained) else 0
        input_from_cpu = hidden if policy.offloaded_blocks else 0

        forward, backward = self._running(trained or own, policy.mlp_tile, tokens, graphed_queries)
        backward = backward if trained else forward
        moments = {  # Activations and buffers
            "last block's forward pass": (saved - last_block + forward, weights.in_forward + workspace),
            "last block's backward pass": (saved - last_block + backward, weights.in_backward + workspace),
            "collective between two blocks": (saved + 2 * hidden, weights.in_collective),
            "optimizer's step": (0, self.optimizer_workspace),
        }
        if own.stop == len(self._kinds):
            moments["head and loss"] = (saved + self._head_bytes(tokens), weights.in_head)
        if checkpointed:
            moments["first recomputation"] = (inputs + input_from_cpu + backward, weights.in_recomputation + workspace)
        elif self._hardware.device_type == "cuda" and not sharding.shards_adapters and self._model.lora.parts:
            # The adapters' gradients wait until then, beside their cast copies.
            moments["end of the backward pass"] = (backward, 2 * weights.trained_alone)
        activations, buffers = max(moments.values(), key=sum)

        # A stage holds what it has received and sent, and the gradient of one of them.
        carries = [self.carry_bytes(cut) * tokens for cut in (own.start, own.stop) if 0 < cut < len(self._kinds)]
        around = self._bytes_per_token * tokens + sum(carries)
        activations += around + max(carries, default=0)
        # Each micro-batch in flight has a CUDA graph's pool to itself, and buffers outside it.
        each = activations + buffers + sum(carries) if graphed_queries else saved + around
        waiting = (sharding.stage_count - stage - 1) * each
        waiting *= 1 + _CPU_FRAGMENTATION * (self._hardware.device_type == "cpu")
        overhead = self._library_bytes(weights, activations + buffers, backward)
        buffers += weights.root + weights.resident + self._hardware.used_bytes + overhead
        sizes = weights.frozen, weights.trained, activations, buffers
        return Breakdown(*(size / GIB for size in sizes)), waiting / GIB

    def _sum_saved(self, tokens: int, compiled: bool) -> list[float]:
        """By the blocks before each one, with no activation checkpointing."""
        by_kind = {
            kind: (kind.trace.saved_compiled if compiled else kind.trace.saved).at(tokens)
            + kind.saved_per_token * tokens
            for kind in set(self._kinds)
        }
        return list(itertools.accumulate(map(by_kind.__getitem__, self._kinds), initial=0))

    def _running_block_bytes(
        self, blocks: range, mlp_tile: int | None, tokens: int, graphed_queries: int
    ) -> tuple[float, float]:
        """The most that one of these holds in its forward pass, and in either pass if a backward pass follows."""
        by_kind = []
        for kind in set(self._kinds[blocks.start : blocks.stop]):
            block, saved_by_attention = kind.trace, kind.saved_per_token * tokens
            forward, first_half = block.forward.at(tokens), block.first_half.at(tokens)
            second_half = block.second_half.at(tokens)
            if mlp_tile and tokens > mlp_tile:
                tile = math.ceil(tokens / math.ceil(tokens / mlp_tile))
                untiled = block.between_halves.at(tokens) + 3 * self.residual_bytes * tokens
                second_half = untiled + block.second_half.at(tile) - block.between_halves.at(tile)
                forward = min(forward, max(first_half, second_half))
            mixer = block.mixer_backward.at(tokens) + kind.workspace_per_token * tokens
            mixer += kind.workspace_per_graphed_query * graphed_queries
            by_kind.append((saved_by_attention + forward, saved_by_attention + max(first_half, mixer, second_half)))
        forwards, backwards = zip(*by_kind, strict=True)
        return max(forwards), max(backwards)

    def _head_bytes(self, tokens: int) -> float:
        config, dtype = self._model.config, self._model.dtypes.weights
        device, weight = torch.device(self._hardware.device_type), self._model.head.weight
        chunk, trained = chunk_rows(config.vocab_size, dtype, device), 0
        if weight.requires_grad:  # Its cast copy, the gradient of the earlier chunks, and on a GPU that of one chunk
            chunk = trained_chunk_rows(config.vocab_size, config.width, dtype, device)
            copy = (dtype != torch.float32) * weight.numel() * dtype.itemsize
            chunk_gradient = (device.type != "cpu") * weight.nbytes
            # The only chunk's gradient is made in the backward pass, when the cast is gone.
            trained = copy + weight.nbytes + chunk_gradient if tokens > chunk else max(copy, chunk_gradient)
        logits, hidden = min(tokens, chunk) * config.vocab_size * dtype.itemsize, self.residual_bytes * tokens
        return trained + max(logits + 3 * hidden, 6 * hidden)  # The backward pass scales its gradient in float32.

    def _library_bytes(self, weights: ShardingBytes, transient: float, block_temporaries: float) -> float:
        if self._hardware.device_type != "cpu":
            return CUBLAS_BYTES if self._hardware.device_type == "cuda" else 0
        kernels = _CPU_KERNEL_BYTES[self._model.dtypes.weights.itemsize]
        all_gather = max(weights.root, weights.in_collective / 2)
        gloo = all_gather + min(2 * all_gather, _GLOO_HEAP_BYTES)  # It works in a copy, and its threads have heaps.
        # A block's temporaries seldom fit the gaps that the last block's have left, so the heap holds them twice.
        fragmentation = _CPU_FRAGMENTATION * (transient + weights.resident) + min(
            block_temporaries, _MOST_TEMPORARIES_IN_HEAP
        )
        return kernels + gloo + self._compiled * _CPU_COMPILER_BYTES + fragmentation


def _attention_bytes(mixer: MixerConfig, model: GPT, hardware: Hardware, longest: int) -> tuple[int, ...]:
    """For `_Kind`: what the device's kernel saves beyond q, k, v and the result, and its backward pass's workspace."""
    if not isinstance(mixer, AttentionConfig):  # The other mixers' ops allocate on the meta device as anywhere.
        return ()
    size, kernel = model.dtypes.weights.itemsize, attention_kernel(mixer, hardware.fast_paths)
    queries, keys = mixer.heads * mixer.head_size, mixer.kv_heads * mixer.head_size
    if kernel in ("flash_attention", "capped_attention"):
        # It sums q's gradient in float32, and makes those of k and v for every head.
        return 4 * mixer.heads * (1 + mixer.sinks), 4 * queries + (2 * queries * size if keys < queries else 0)
    graphed = 4 * mixer.heads * -(-mixer.head_size // 64) * 64 if kernel else 0  # q's gradient, in tiles of 64 columns
    if mixer.sinks or (hardware.device_type == "mps" and mixer.head_size > 256):
        return 0, 4 * (queries + 3 * keys + _SCORES_PER_KEY * mixer.heads), graphed
    if hardware.device_type == "mps":  # Its backward pass needs every score, and all of it is in float32.
        return 4 * (3 * queries + mixer.heads * longest), 8 * mixer.heads * longest
    if hardware.device_type == "cuda":  # Keys and values are repeated per head, and the result is kept twice.
        return (3 * queries - 2 * keys) * size, 4 * queries, graphed
    return 0 if model.dtypes.weights == torch.bfloat16 else queries * size, 8 * queries
