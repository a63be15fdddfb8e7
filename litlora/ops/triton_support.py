"""Whether Triton kernels can run on this machine's GPUs."""

import functools

from torch.utils._triton import has_triton


@functools.cache
def triton_works() -> bool:
    """Being installed is not enough: Triton builds its launcher with a C compiler and Python's headers."""
    if not has_triton():
        return False
    from triton.runtime import driver

    try:
        driver.active.get_current_target()
    except Exception:  # A missing compiler, header or CUDA library each raises its own kind.
        return False
    return True
