"""The checks of torch.compile and of CUDA graphs, on a copy of each kind of block."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from litlora.batch import Batch, Piece
from litlora.model.fast_path_checks import kernels
from litlora.model.fast_path_checks.case import TOKENS, TOLERANCES, Case, packed_batch, require_agreement
from litlora.model.fast_path_checks.random_weights import randomise
from litlora.model.graphs import CudaGraphs
from litlora.model.kinds import block_kinds
from litlora.model.lora import CastAdapters
from litlora.model.transforms import compile_between_linears, compile_block, keep_compiled_code
from litlora.ops.dropout import KEY_RANGE

_EIGHT_BIT_TOLERANCE = 0.15  # Where two versions round to 8 bits at different points
_MAX_TUNED_TOKENS = 4096


def compiled_blocks(case: Case) -> None:
    for block in _block_copies(replace(case, compiled=True)):
        block.compile(min(case.tokens, _MAX_TUNED_TOKENS))
        batch = block.batch().to(case.device)
        with torch.compiler.set_stance("force_eager"):
            expected = block.output_and_gradients(block.run, batch)
        require_agreement(block.output_and_gradients(block.run, batch), expected, _block_tolerance(case))


def graphed_blocks(case: Case) -> None:
    if "delta_rule" in case.used:
        kernels.delta_rule(case, fixed_shape=True)
    for block in _block_copies(case):
        other = block.batch(60, 100, 13)  # Differs from the captured batch, to expose values frozen in the graph
        expected = block.output_and_gradients(block.run, other.to(case.device))  # Also the warm-up for a capture
        graphs = CudaGraphs(block.run, case.device)
        graphs(block.batch())
        require_agreement(block.output_and_gradients(graphs, other), expected, _block_tolerance(case))


def _block_tolerance(case: Case) -> float:
    return TOLERANCES[case.dtype] if case.model.dtypes.matmul == "exact" else _EIGHT_BIT_TOLERANCE


def _block_copies(case: Case) -> Iterator["_BlockCopy"]:
    """One for each kind of block that is trained."""
    model = case.model
    kinds = list(enumerate(block_kinds(model)))[min(model.lora.backward_from, len(model.blocks) - 1) :]
    for index in {kind: index for index, kind in kinds}.values():
        yield _BlockCopy(case, index)


class _BlockCopy:
    """The forward and backward pass of a copy of one block, with random weights."""

    def __init__(self, case: Case, index: int) -> None:
        model, self._case = case.model, case
        self._block = block = copy.deepcopy(model.block(index)).to_empty(device=case.device)
        with torch.no_grad():
            for name, module in block.named_modules():
                randomise(case, module)
                if name == "router":  # Or rounding would send some tokens to other experts.
                    module.get_parameter("weight").zero_()
        if case.compiled:
            keep_compiled_code()
            (compile_between_linears if case.between_linears else compile_block)(block)
        if case.cast_adapters:
            CastAdapters(block)
        self._shares_prefixes = kernels.shares_prefixes(block.config.mixer, case.used)
        angles = model.angles_of(index)
        self._angles = None if angles is None else copy.deepcopy(angles).to(case.device)
        stream = (model.config.residual_width,), model.dtypes.residual
        self._inputs, self._d_outputs = (
            [
                case.random(TOKENS, *shape, seed=seed, dtype=dtype)
                for seed, (shape, dtype) in enumerate([stream, *((one, case.dtype) for one in carried.values())], first)
            ]
            for first, carried in ((1, block.reads), (11, block.writes))
        )
        self._trained = [parameter for parameter in block.parameters() if parameter.requires_grad]
        self._results = [torch.empty_like(tensor) for tensor in (self._inputs[0], *self._inputs, *self._trained)]

    def batch(self, first: int = 130, second: int = 41, shared: int = 40) -> Batch:
        return self._with_dropout(packed_batch(first, second, shared * self._shares_prefixes))

    def compile(self, tokens: int) -> None:
        """The compiler tunes its kernels for the size of their first call, and the run will use the same ones."""
        piece = Piece(range(TOKENS), 0, TOKENS)
        batch = Batch.of_pieces([piece] * -(-tokens // TOKENS))
        self._forward_backward(self._with_dropout(batch).to(self._case.device))

    def run(self, batch: Batch) -> None:
        for result, value in zip(self._results, self._forward_backward(batch), strict=True):
            result.copy_(value)

    def _forward_backward(self, batch: Batch) -> list[Tensor]:
        """The block's output, then the gradients of its inputs and of its trained parameters."""
        x, *carried = (tensor[batch.tokens].requires_grad_() for tensor in self._inputs)
        cos, sin = (None, None) if self._angles is None else self._angles(batch.positions, batch.lengths)
        y = self._block(x, cos, sin, batch, None, False, *carried)
        outputs, d_outputs = y if self._block.writes else [y], [d_y[batch.tokens] for d_y in self._d_outputs]
        return [outputs[0].detach(), *torch.autograd.grad(outputs, [x, *carried, *self._trained], d_outputs)]

    def _with_dropout(self, batch: Batch) -> Batch:
        keys = torch.randint(KEY_RANGE, batch.tokens.shape, generator=torch.Generator().manual_seed(0))
        return replace(batch, dropout_keys=keys if self._case.model.lora.dropout else None)

    def output_and_gradients(self, run: Callable[[Batch], None], batch: Batch) -> list[Tensor]:
        """The parameters' gradients are joined, since a small one, such as a key bias's, is all rounding error."""
        for result in self._results:
            result.zero_()
        run(batch)
        y, d_x, *others = self._results
        samples = [gradient.flatten()[:: 1 + gradient.numel() // 2**18] for gradient in others]
        return [y.clone(), d_x.clone(), *([torch.cat(samples)] if samples else [])]
