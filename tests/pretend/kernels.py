"""Triton's kernels on the pretend GPU: each is compiled for the card and launched, and then interpreted."""

import copy
import functools
import os
import re

from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map
from triton import next_power_of_2
from triton.runtime import Autotuner, jit
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.pretend import SHORTCUTS
from tests.pretend.interpreter import interpret
from tests.pretend.references import softmax_gradient_kernel
from tests.pretend.values import on_host, submit, wrap

_LARGEST_BLOCK = 2**20  # Triton's limit, in elements


def _submit_kernel(kernel, grid, arguments, options) -> None:
    def host(value):
        if isinstance(value, TensorDescriptor):
            return TensorDescriptor(on_host(value.base), value.shape, value.strides, value.block_shape)
        return on_host(value)

    arguments, options = tree_map(host, (arguments, options))
    options = {name: value for name, value in options.items() if name in kernel.arg_names}
    function = SHORTCUTS.get(kernel.__name__) or functools.partial(interpret, kernel, grid)
    submit(functools.partial(function, *arguments, **options))


def _with_few_programs(config, kernel, arguments):
    """The interpreter's time goes by the number of programs, so Inductor's kernels get blocks as large as they can."""
    blocks = dict(config.kwargs)
    if blocks.keys() - {"R0_BLOCK"} != {"XBLOCK"}:
        return config
    sizes = dict(zip(kernel.arg_names, arguments, strict=False))
    rows, columns = sizes["xnumel"], next_power_of_2(sizes.get("r0_numel", 1))
    if fixed := re.search(r"R0_BLOCK: tl.constexpr = (\d+)", kernel.src):
        columns = int(fixed[1])
    # Inductor leaves out the mask where its own blocks divide the size.
    blocks["XBLOCK"] = next_power_of_2(rows) if "xindex < xnumel" in kernel.src else rows & -rows
    if "R0_BLOCK" in blocks:
        columns = blocks["R0_BLOCK"] = min(columns, 4096) if "r0_index < r0_numel" in kernel.src else blocks["R0_BLOCK"]
    blocks["XBLOCK"] = max(1, min(blocks["XBLOCK"], _LARGEST_BLOCK // columns))
    config = copy.copy(config)
    config.kwargs = blocks
    return config


def install() -> None:
    SHORTCUTS.setdefault("softmax_gradient_kernel", softmax_gradient_kernel)  # It has a program for each token.

    @wrap(jit.JITFunction, "run")
    def _(run, kernel, *arguments, grid, warmup, **options):
        with _disable_current_modes():
            compiled = run(*arguments, grid=grid, warmup=warmup, **options)
            if not warmup:
                _submit_kernel(kernel, grid, arguments, options)
        return compiled

    os.environ["FLA_CACHE_RESULTS"] = "0"  # The choice below must not be kept for a real card.

    @wrap(Autotuner, "prune_configs")
    def _(prune, tuner, options):
        return prune(options)[:1]  # Every variant would be compiled, and all take 1 ms.

    Autotuner._bench = lambda *arguments, **options: [1.0] * 3

    @wrap(CachingAutotuner, "run")
    def _(run, tuner, *arguments, **options):
        with _disable_current_modes():
            run(*arguments, **options)
            if not tuner.fn.fn:  # A kernel from Inductor's cache comes without its Python function.
                tuner.fn = tuner._reload_kernel().fn
            config = _with_few_programs(tuner.launchers[0].config, tuner.fn, arguments)
            arguments, grid = tuner._interpret_args_grid(arguments, config)
            _submit_kernel(tuner.fn, grid, arguments, config.kwargs)
