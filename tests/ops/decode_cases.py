"""The kernels for decoding beside their references, in Triton's interpreter or on a GPU."""

import torch

from litlora.batch import Batch, Piece
from litlora.ops import activation, rotate, scan
from litlora.ops.attention import decode_attention_reference
from litlora.ops.triton import decode as decode_triton
from litlora.ops.triton import quantised as quantised_triton
from tests.quant.cases import random_packed

# Query heads, key-value heads, head size and RoPE's pairs
HEADS = [(4, 2, 16, 8), (3, 1, 20, 3), (2, 2, 8, 0)]
# Query heads, key-value heads, head size, window and soft cap
ATTENTIONS = [(4, 2, 16, None, None), (17, 1, 20, 70, None), (2, 2, 8, 5, 1.5)]
GATES = [*((kind, False) for kind in activation.ACTIVATIONS), ("clamped_swiglu", True)]  # And whether interleaved


def assert_close(ours, expected):
    error = (ours.cpu().double() - expected.cpu()).norm() / expected.cpu().double().norm()
    assert ours.shape == expected.shape and error < 4 * torch.finfo(ours.dtype).eps, error


def check_product(quant, tokens, rank, tensor_cores, dtype, device, rows=19):
    packed, tables, dense = random_packed(quant, rows)
    x, xa, b = (torch.randn(shape).to(dtype) for shape in ((tokens, quant.inputs), (tokens, rank), (rows, rank)))
    expected = x.double() @ dense.double().T + xa.double() @ b.double().T
    x, packed, tables, xa, b = (t if t is None else t.to(device) for t in (x, packed, tables, xa, b))
    adapter = (xa, b) if rank else (None, None)
    assert_close(quantised_triton.forward(x, packed, quant, tables, *adapter, tensor_cores), expected)


def check_rotate_and_cache(heads, groups, size, pairs, dtype, device):
    q, k, v = torch.randn(3, heads + 2 * groups, size).to(device, dtype).split([heads, groups, groups], 1)
    angles, positions = torch.randn(3, 1, pairs).to(device), torch.tensor([4, 0, 2]).to(device)
    rope = (angles.cos(), angles.sin()) if pairs else (None, None)
    expected = torch.randn(2, 3, groups, 5, size).to(device, dtype)
    ours = expected.clone()
    rotated = decode_triton.rotate_and_cache(q, k.contiguous(), v, *rope, *ours, positions)
    assert_close(rotated, rotate.rotate_and_cache_reference(q, k, v, *rope, *expected, positions))
    assert_close(ours, expected)


def check_attention(heads, groups, size, window, cap, dtype, device):
    batch = Batch.of_pieces([Piece([0], past, past + 1) for past in (0, 149, 63)])
    q, cache = torch.randn(3, heads, size).to(dtype), torch.randn(2, 3, groups, 160, size).to(dtype)
    expected = decode_attention_reference(q.double(), *cache.double(), batch, window, 0.4, cap)
    cache[:, 0, :, 1:] = torch.nan  # Past the row's end
    on_device = q.to(device), *cache.to(device)[:, :, :, :150], batch.to(torch.device(device))
    assert_close(decode_triton.decode_attention(*on_device, window, 0.4, cap), expected)


def check_delta_step(dtype, device):
    q, k, v = torch.randn(2, 3 + 3 + 6, 40).to(device, dtype).split([3, 3, 6], 1)
    inputs = q[..., :12], k[..., :12], v, -torch.rand(2, 6).to(device), torch.rand(2, 6).to(device, dtype)
    expected = torch.randn(2, 6, 12, 40).to(device)
    ours = expected.clone()
    y = decode_triton.gated_delta_step(*inputs, ours, 1e-6)
    assert_close(y, scan.gated_delta_step_reference(*inputs, expected))
    assert_close(ours, expected)


def check_activation(gate, dtype, device):
    x = (3 * torch.randn(3, 2 * 1100)).to(device, dtype)
    assert_close(decode_triton.gated_activation(x, *gate), activation.gated_activation_reference(x.double(), *gate))


if __name__ == "__main__":  # With TRITON_INTERPRET=1, which has no bfloat16
    from litlora.quant.quantise import chosen_format
    from tests.quant.cases import FORMATS

    torch.manual_seed(0)
    for index, quant in enumerate([*FORMATS, chosen_format("nf4", 1100)]):
        check_product(quant, 1 + index % 2, index % 3 * 20, False, (torch.float32, torch.float16)[index % 2], "cpu", 5)
        check_product(quant, (2, 17)[index % 2], index % 3 * 20, True, torch.float16, "cpu")
    for sizes in ATTENTIONS:
        check_attention(*sizes, torch.float16, "cpu")
    for dtype in (torch.float32, torch.float16):
        for sizes in HEADS:
            check_rotate_and_cache(*sizes, dtype, "cpu")
        check_delta_step(dtype, "cpu")
        for gate in GATES:
            check_activation(gate, dtype, "cpu")
