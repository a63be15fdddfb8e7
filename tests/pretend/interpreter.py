"""Triton's interpreter, for kernels that are also compiled in this process, with bfloat16 and less bookkeeping."""

import dataclasses
import functools
import sys

import numpy as np
import torch
import triton.language as tl
from torch.utils._pytree import tree_map
from triton.language import core
from triton.runtime import interpreter, jit


class _Libdevice:
    def __getattr__(self, name):
        def function(*tensors):
            values = getattr(torch, name)(*(torch.from_numpy(np.array(t.handle.data)) for t in tensors)).numpy()
            return tl.tensor(interpreter.TensorHandle(values, tensors[0].dtype.scalar), tensors[0].type)

        return function


class _LoopIndex(int):
    """In compiled code it is a tensor."""

    def to(self, dtype):
        return tl.full((), int(self), dtype)


def _range(*bounds):
    return map(_LoopIndex, range(*bounds))


@functools.cache
def _interpretable(function):
    return interpreter.InterpretedFunction(function).rewrite()


def _convert_float(values, source, target, rounding, convert=interpreter._convert_float):
    """To the nearest even value, as a GPU does."""
    if source == tl.bfloat16 and target == tl.float32:
        return values.astype(np.uint32) << 16
    if source != tl.float32 or target not in (tl.float8e4nv, tl.bfloat16):
        return convert(values, source, target, rounding)
    dtype, bits = (torch.bfloat16, torch.uint16) if target == tl.bfloat16 else (torch.float8_e4m3fn, torch.uint8)
    return torch.from_numpy(np.array(values)).to(dtype).view(bits).numpy()


# ---- Most of the interpreter's time would go into building the same types and shapes for every value.

_made: dict = {}


def _numpy_dtype(dtype, find=interpreter._get_np_dtype):
    key = ("numpy", dtype.scalar.name)
    return _made.get(key) or _made.setdefault(key, find(dtype))


def _make_block_type(self, element_ty, shape, make=core.block_type.__init__):
    key = (element_ty.name, *(getattr(size, "value", size) for size in shape))
    if key not in _made:
        make(self, element_ty, shape)
        _made[key] = vars(self).copy()
    vars(self).update(_made[key])


def _make_tensor(self, handle, type, make=core.tensor.__init__):
    if type.name not in _made:
        make(self, None, type)
        _made[type.name] = vars(self).copy()
    vars(self).update(_made[type.name], handle=handle)


def _broadcast(left, right, broadcast=interpreter.interpreter_semantic.broadcast_impl_value):
    alike = left.type.is_block() == right.type.is_block() and left.handle.data.shape == right.handle.data.shape
    return (left, right) if alike else broadcast(left, right)


@functools.cache
def _patches() -> list[tuple[object, str, object]]:
    """What makes Triton's language interpreted, for every nested kernel at once. Finding it takes milliseconds."""
    scope = interpreter._patch_lang(interpret)  # It patches `tl` and `core`, which it finds among our globals.
    patches = [(owner, name, getattr(owner, name)) for owner, name, _ in scope._changes]
    scope.restore()
    builder = interpreter.interpreter_builder
    precisions = (*builder.options.allowed_dot_input_precisions, "bf16x3")
    # The check for overflow only asserts in debug.
    options = dataclasses.replace(builder.options, sanitize_overflow=False, allowed_dot_input_precisions=precisions)
    return [
        *patches,
        (tl.tensor, "__index__", lambda self: int(self.handle.data.item())),
        (jit.JITFunction, "__call__", lambda self, *a, **k: _interpretable(self.fn)(*a, **k)),
        (interpreter, "_patch_lang", lambda _: interpreter._LangPatchScope()),
        (interpreter, "_convert_float", _convert_float),
        (interpreter.GridExecutor, "_init_args_hst", lambda self, *given: given),
        (interpreter.GridExecutor, "_restore_args_dev", lambda *_: None),
        (builder, "options", options),
        (interpreter, "_get_np_dtype", _numpy_dtype),
        (core.block_type, "__init__", _make_block_type),
        (core.tensor, "__init__", _make_tensor),
        (interpreter.interpreter_semantic, "broadcast_impl_value", _broadcast),
    ]


def interpret(kernel, grid, /, *arguments, **options) -> None:
    widened = {}

    def widen(value):  # The interpreter has no arithmetic for bfloat16.
        if not isinstance(value, torch.Tensor) or value.dtype != torch.bfloat16 or not value.numel():
            return value
        size = 1 + sum((n - 1) * stride for n, stride in zip(value.shape, value.stride(), strict=True))
        span = value.as_strided((size,), (1,))
        _, wide = widened.setdefault((span.data_ptr(), size), (span, span.float()))
        return wide.as_strided(value.shape, value.stride())

    arguments, options = tree_map(widen, (arguments, options))
    before = [wide.clone() for _, wide in widened.values()]
    scope = interpreter._LangPatchScope()
    module = sys.modules[kernel.fn.__module__]
    for patch in (*_patches(), (module, "libdevice", _Libdevice()), (module, "range", _range)):
        scope.set_attr(*patch)
    try:
        with np.errstate(all="ignore"):
            grid = grid if callable(grid) else tuple(grid)
            interpreter.GridExecutor(_interpretable(kernel.fn), kernel.arg_names, grid)(*arguments, **options)
    finally:
        scope.restore()
    for (span, wide), old in zip(widened.values(), before, strict=True):
        changed = wide.view(torch.int32) != old.view(torch.int32)
        torch.where(changed, wide.bfloat16(), span, out=span)
