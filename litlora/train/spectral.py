"""The spectral optimizer: steepest descent on each adapter's product BA in the spectral norm, with momentum.

A step moves A and B so that each changes the adapted weight by at most half the learning rate, in that norm. For a
factor F (A, or B transposed: both are (r, n)) and the other factor of its adapter:

    scale  = the mean squared gradient of each of F's n columns, as in Adafactor
    root   = (other * other's scale @ other.T) ** -1/2, which undoes the other factor's part in F's gradient
    change = root @ orthogonalised(root @ Nesterov momentum / sqrt(scale)) / sqrt(scale)

Factors of one shape are stacked, all r x r matrices are worked on together, and roots come from a fixed number of
matmuls. So the host launches few kernels and never waits. tutorials/optimizer.md has the measurements.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from litlora.model.lora import LoRALinear
from litlora.options.run import OptimizerOptions
from litlora.parallel.shards import first_row, local

# Adapters are stepped in groups of these bytes, or this share of all if that is more. A group takes 250 kernels, and
# up to 8 times its bytes as workspace, which planner/memory.py counts.
_GROUP_BYTES, _GROUP_SHARE = 2**26, 1 / 16
_SCALE_DAMPING = 1e-2  # Of the largest column's scale
_ROOT_DAMPING = 1e-3  # Of a Gram matrix's trace. It is above TF32's rounding, so no eigenvalue turns negative.
_ROOT_ITERATIONS = 6
_SQUARINGS = 3
_MOST_CHANGE = 0.3  # Of a factor's own norm, in one step. While B is still near zero, nothing else would limit A.
_TINY = 1e-30


class Tensors(NamedTuple):
    """What a step reads and writes of one parameter, or of a stack of factors."""

    value: Tensor
    gradient: Tensor
    momentum: Tensor
    squares: Tensor  # One for each column of each factor. Every rank has all of them.


class _Factors(NamedTuple):
    """Neighbouring factors of one shape in a parameter, such as those of all experts."""

    parameter: Tensor
    start: int  # In elements
    size: int  # How many
    partner: int  # The number of the first one's other factor. As are even, and each B follows its A.
    gain: float  # What the forward pass multiplies them by


class Spectral:
    """Steps these layers' `lora_a` and `lora_b` by their `.grad`, which must stay at one address."""

    def __init__(self, layers: Sequence[LoRALinear], settings: OptimizerOptions, device: torch.device) -> None:
        self.steps = torch.zeros((), device=device)
        self.tensors: dict[Tensor, Tensors] = {}
        for layer in layers:
            for parameter in (layer.lora_a, layer.lora_b):
                assert parameter.grad is not None
                shard, squares = local(parameter), torch.zeros(parameter.numel() // layer.rank, device=device)
                self.tensors[parameter] = Tensors(shard, local(parameter.grad), torch.zeros_like(shard), squares)
        self._groups = [_Group(group, self.tensors, settings) for group in _in_groups(layers)]

    def step(self, rate: float, failed: Tensor) -> None:
        """If the step has `failed`, the gradients must be zero. Then nothing changes."""
        taken = (~failed).float()
        self.steps.add_(taken)
        for group in self._groups:
            group.step(rate, taken)


def _in_groups(layers: Sequence[LoRALinear]) -> Iterator[list[LoRALinear]]:
    sizes = [4 * (layer.lora_a.numel() + layer.lora_b.numel()) for layer in layers]
    size, most = 0, max(_GROUP_BYTES, _GROUP_SHARE * sum(sizes))
    group: list[LoRALinear] = []
    for layer, own in zip(layers, sizes, strict=True):
        if group and size + own > most:
            yield group
            group, size = [], 0
        group.append(layer)
        size += own
    if group:
        yield group


class _Group:
    """Layers that are stepped together. No factor's result depends on which others are in its group."""

    def __init__(self, layers: list[LoRALinear], tensors: Mapping[Tensor, Tensors], settings: OptimizerOptions) -> None:
        self._settings, self._rank = settings, layers[0].rank
        self._own: dict[Tensor, Tensors] = {p: tensors[p] for layer in layers for p in (layer.lora_a, layer.lora_b)}
        self._stacks: dict[tuple[int, bool], list[_Factors]] = defaultdict(list)  # By n, and whether they are Bs
        number = 0
        for layer in layers:
            starts = [0, 0]
            for outputs, alike in itertools.groupby(layer.adapted.values()):
                count = len(list(alike))
                sides = (layer.lora_a, layer.inputs, 1.0), (layer.lora_b, outputs, layer.scale)
                for is_b, (parameter, n, gain) in enumerate(sides):
                    factors = _Factors(parameter, starts[is_b], count, number + 1 - is_b, gain)
                    self._stacks[n, bool(is_b)].append(factors)
                    starts[is_b] += count * n * self._rank
                number += 2 * count
        in_order = [(f.partner + 2 * i, f.gain) for f in itertools.chain(*self._stacks.values()) for i in range(f.size)]
        places = {partner ^ 1: place for place, (partner, _) in enumerate(in_order)}
        device = self._own[layers[0].lora_a].squares.device
        self._partners = torch.tensor([places[partner] for partner, _ in in_order], device=device)
        self._gains = torch.tensor([gain for _, gain in in_order], device=device).view(-1, 1, 1)
        first = layers[0].lora_a
        self._mesh = first.device_mesh if isinstance(first, DTensor) else None
        self._unsharded_views = self._views(self._own) if self._mesh is None else []

    def step(self, rate: float, taken: Tensor) -> None:
        if self._mesh is None:
            self._step(self._unsharded_views, rate, taken)
            return
        # A shard is a run of rows, which may end inside a factor. So each rank steps whole factors and keeps its rows.
        # Adapters are small beside the frozen weights, which FSDP all-gathers in every micro-batch.
        sizes = [parameter.numel() for parameter in self._own]
        buffer = taken.new_zeros(3, sum(sizes))
        whole: dict[Tensor, Tensors] = {}
        shards: list[Tensor] = []
        rows: list[Tensor] = []
        for (parameter, own), piece in zip(self._own.items(), buffer.split(sizes, 1), strict=True):
            value, gradient, momentum = piece.unflatten(1, parameter.shape)
            whole[parameter], first = Tensors(value, gradient, momentum, own.squares), first_row(parameter)
            shards += own[:3]
            rows += [tensor[first : first + len(own.value)] for tensor in whole[parameter][:3]]
        torch._foreach_copy_(rows, shards)
        dist.all_reduce(buffer, group=self._mesh.get_group(self._mesh.ndim - 1))
        self._step(self._views(whole), rate, taken)
        torch._foreach_copy_(shards, rows)

    def _views(self, tensors: Mapping[Tensor, Tensors]) -> list[list[list[Tensor]]]:
        """By stack and by field of `Tensors`, the flat pieces that make it up."""

        def pieces(factors: _Factors, n: int) -> list[Tensor]:
            *matrices, squares = tensors[factors.parameter]
            columns = factors.size * n
            own_squares = squares.narrow(0, factors.start // self._rank, columns)
            return [
                *(matrix.view(-1).narrow(0, factors.start, columns * self._rank) for matrix in matrices),
                own_squares,
            ]

        return [
            [list(field) for field in zip(*(pieces(factors, n) for factors in stack), strict=True)]
            for (n, _), stack in self._stacks.items()
        ]

    def _step(self, views: list[list[list[Tensor]]], rate: float, taken: Tensor) -> None:
        copies = [Tensors(*map(torch.cat, fields)) for fields in views]
        stacks = []
        for (n, is_b), (*matrices, squares) in zip(self._stacks, copies, strict=True):
            wide = [m.view(-1, n, self._rank).mT if is_b else m.view(-1, self._rank, n) for m in matrices]
            stacks.append(Tensors._make([*wide, squares.view(-1, 1, n)]))
        _update(stacks, self._partners, self._gains, self._settings, rate, taken)
        targets: list[Tensor] = []
        sources: list[Tensor] = []
        for fields, copy in zip(views, copies, strict=True):
            for pieces, joined in zip(fields, copy, strict=True):
                if joined is not copy.gradient:
                    targets += pieces
                    sources += joined.split([piece.numel() for piece in pieces])
        torch._foreach_copy_(targets, sources)


def _update(
    stacks: list[Tensors],  # (count, r, n), and squares of (count, 1, n). Changed in place, the gradients too
    partners: Tensor,  # (N,), each factor's other one, counting through all stacks
    gains: Tensor,  # (N, 1, 1)
    settings: OptimizerOptions,
    rate: float,
    taken: Tensor,  # (), 0 in a step that is skipped
) -> None:
    def by_stack(joint: Tensor) -> Sequence[Tensor]:
        return joint.split([len(stack.value) for stack in stacks])

    scales = [_column_scales(stack.squares) for stack in stacks]
    grams = torch.cat([stack.value * scale @ stack.value.mT for stack, scale in zip(stacks, scales, strict=True)])
    roots = inverse_root(grams)[partners]
    momentum_weight, squares_weight = (taken * (1 - beta) for beta in settings.betas)
    changes, largest = [], []
    for (_, gradient, momentum, squares), root, scale in zip(stacks, by_stack(roots), scales, strict=True):
        new_squares = (root @ gradient).square_().mean(1, keepdim=True)
        squares.lerp_(new_squares, squares_weight)
        largest.append(new_squares.amax(2, keepdim=True))
        ahead = gradient.lerp_(momentum.lerp_(gradient, momentum_weight), settings.betas[0])
        changes.append((root @ ahead).mul_(scale.rsqrt_()))
    for index, mixing in enumerate(by_stack(roots @ inverse_root(_grams(changes)))):
        changes[index] = (mixing @ changes[index]).mul_(scales[index])

    values = [stack.value for stack in stacks]
    norms, change_norms = (largest_eigenvalue(_grams(values + changes)).sqrt_().unflatten(0, (2, -1)) * gains).unbind()
    most = (_MOST_CHANGE * norms).clamp_(min=math.sqrt(rate / 2))  # So that a factor of zeros can start to grow
    sizes = torch.minimum(rate / 2 / norms[partners].clamp_(min=_TINY), most) / change_norms.clamp_(min=_TINY)
    # An expert that no token reached stays as it is. Otherwise its old momentum would go on making whole steps.
    sizes = torch.where(torch.cat(largest) > 0, sizes, 0)
    for value, change, size in zip(values, changes, by_stack(sizes), strict=True):
        if settings.weight_decay:
            value.mul_(1 - taken * (rate * settings.weight_decay))
        value.addcmul_(change, size, value=-1)


def _column_scales(squares: Tensor) -> Tensor:  # (N, 1, n), with a mean of 1
    scales = (squares / squares.amax(2, keepdim=True).clamp_(min=_TINY)).add_(_SCALE_DAMPING)
    return scales.div_(scales.mean(2, keepdim=True))


def _grams(stacks: Sequence[Tensor]) -> Tensor:  # (count, r, n) each -> (N, r, r)
    return torch.cat([stack @ stack.mT for stack in stacks])


def _trace(grams: Tensor) -> Tensor:  # (N, r, r) -> (N, 1, 1), never 0
    return grams.diagonal(dim1=1, dim2=2).sum(1).clamp_(min=_TINY).view(-1, 1, 1)


def inverse_root(grams: Tensor) -> Tensor:  # (N, r, r)
    """(gram + damping) ** -1/2, by the coupled Newton-Schulz iteration."""
    identity, trace = torch.eye(grams.shape[1], device=grams.device), _trace(grams) * (1 + _ROOT_DAMPING)
    lowest = _ROOT_DAMPING / (1 + _ROOT_DAMPING)
    root, inverse = torch.addcdiv(lowest * identity, grams, trace), identity.expand_as(grams)
    low = math.sqrt(lowest)  # The eigenvalues of `inverse @ root` lie between this squared and 1.
    for _ in range(_ROOT_ITERATIONS):
        # Stretched so that both ends of that range land on one value, which takes half as many iterations.
        stretch = math.sqrt(3 / (1 + low + low**2))
        step = torch.baddbmm(identity, inverse, root, beta=1.5 * stretch, alpha=-0.5 * stretch**3)
        root, inverse, low = root @ step, step @ inverse, 1.5 * stretch * low - 0.5 * (stretch * low) ** 3
    return inverse * trace.rsqrt()


def largest_eigenvalue(grams: Tensor) -> Tensor:  # (N, r, r) -> (N, 1, 1)
    """By power iteration from every direction at once. It may be a few percent low."""
    norm = functools.partial(torch.linalg.vector_norm, dim=(1, 2), keepdim=True)
    trace = _trace(grams)
    power = unit = grams / trace
    for _ in range(_SQUARINGS):
        power = power @ power
        power = power / norm(power).clamp_(min=_TINY)
    return norm(unit @ power) * trace
