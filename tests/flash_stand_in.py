"""A CPU stand-in for torch's variable-length flash kernel, so that what surrounds the kernel is tested without a GPU.

Like the kernel, it reads only the bounds, aligns the causal mask at the end, and writes nothing outside the segments.
"""

import contextlib
from dataclasses import replace

import torch

from litlora.model import fast_paths
from tests.pretend.references import REFERENCES, aten


def _forward(q, k, v, token_bounds, key_bounds, *others, **options):
    assert token_bounds.dtype == key_bounds.dtype == torch.int32
    results = REFERENCES[aten._flash_attention_forward.default](q, k, v, token_bounds, key_bounds, *others, **options)
    return *results, *(torch.empty(0) for _ in range(3))


@contextlib.contextmanager
def flash_on_the_cpu(monkeypatch):
    """The table of fast paths then offers a CPU flash attention and CUDA graphs, and checks them as on a GPU."""
    anywhere = {"devices": ("cpu",), "needs_16_bits": False}
    changes = {"flash_attention": anywhere | {"lacks": lambda case: None}, "cuda_graphs": anywhere}
    table = {name: replace(path, **changes.get(name, {})) for name, path in fast_paths.FAST_PATHS.items()}
    monkeypatch.setattr(fast_paths, "FAST_PATHS", table)
    monkeypatch.setattr("litlora.ops.kernels._in_use", set())
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", _forward, "CPU")
        library.impl("_flash_attention_backward", REFERENCES[aten._flash_attention_backward.default], "CPU")
        yield
