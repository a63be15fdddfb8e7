"""The checks of single kernels."""

import functools
import itertools
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor
from torch.nn import attention as torch_attention

from litlora.batch import Batch, Piece
from litlora.model.config import AttentionConfig, DeltaNetConfig, MixerConfig
from litlora.model.experts import BIAS_COLUMNS, ExpertLinear
from litlora.model.fast_path_checks.case import (
    DISTINCT_ROWS,
    TOKENS,
    TOLERANCES,
    Case,
    Failure,
    packed_batch,
    require_agreement,
)
from litlora.model.fast_path_checks.random_weights import random_tables, random_weight
from litlora.model.lora import LoRALinear, linear_layers
from litlora.ops import activation, attention, eight_bit, log_probs, quantised_matmul, rotate, scan
from litlora.ops.attention import gather_rows, tiled_attention
from litlora.ops.dequantise import dequantise_into, dequantise_reference
from litlora.ops.grouped_matmul import grouped_matmul, grouped_matmul_reference
from litlora.ops.kernels import set_use
from litlora.ops.matmul import backward_product, forward_product, weight_gradient, weight_gradient_reference

_WINDOW, _PACKED_ROWS, _EXPERTS = 37, 19, 4
_EXPERT_ROWS = 520  # Several full tiles and a partial one. Mixtral's real size would take gigabytes.


def triton_launcher(case: Case) -> None:
    """Being installed is not enough: Triton builds its launcher with a C compiler and Python's headers."""
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Fused multiply-adds. Triton 3.9 warns unless it is told.
    try:
        from triton.runtime import driver

        driver.active.get_current_target()
    except Exception as error:  # A missing package, compiler, header or CUDA library each raises its own kind.
        cause = str(error).partition("\n")[0].rstrip(".")
        raise Failure(f"Triton did not start. It needs a C compiler and Python's headers ({cause})") from None


# Attention


def attention_kernel(mixer: AttentionConfig, used: Collection[str]) -> str | None:
    """Which of the `used` paths runs this attention on a whole packed batch, as `ops/attention.py` chooses it."""
    if mixer.head_size % 8:
        return None
    fits = mixer.head_size <= 256
    if mixer.score_cap:
        able = ["capped_attention"] * (fits and not mixer.sinks)
    else:
        able = ["flash_attention"] * fits + ["efficient_attention"]
    return next((name for name in able if name in used), None)


def attentions_of(name: str, case: Case) -> list[AttentionConfig]:
    """Those that this path would run."""
    return [mixer for mixer in case.model.config.attentions if attention_kernel(mixer, {*case.used, name}) == name]


def flash_attention(case: Case) -> None:
    restore_flash_attention_2()  # An earlier model may have switched on version 3, which is checked next.
    _compare_attention(case, "flash_attention", attention.flash_attention)


def flash_attention_3(case: Case) -> None:
    """Torch ships FlashAttention 2. Version 3 is made for Hopper, and takes over the same op."""
    torch_attention.activate_flash_attention_impl("FA3")
    _compare_attention(case, "flash_attention", attention.flash_attention)


def restore_flash_attention_2() -> None:
    if torch_attention.current_flash_attention_impl() == "FA3":
        torch_attention.restore_flash_attention_impl()


def efficient_attention(case: Case) -> None:
    _compare_attention(case, "efficient_attention", attention.efficient_attention)


def capped_attention(case: Case) -> None:
    from litlora.ops.triton.attention import capped_attention  # CPU builds of torch come without Triton.

    _compare_attention(case, "capped_attention", capped_attention)


def _compare_attention(case: Case, name: str, fast: Callable[..., Tensor]) -> None:
    def attend(mixer: AttentionConfig, is_fast: bool, q: Tensor, k: Tensor, v: Tensor, *sinks: Tensor) -> Tensor:
        batch = packed_batch(shared=40 * shares_prefixes(mixer, {name})).to(case.device)
        k, v = (t if batch.key_index is None else gather_rows(t, batch.key_index) for t in (k, v))
        inputs, cap = (q, k, v, batch, mixer.window, mixer.head_size**-0.5), mixer.score_cap
        if is_fast:
            return fast(*inputs, *([cap] if cap else sinks))
        return tiled_attention(*inputs, cap, *sinks) if cap or sinks else attention.attention_reference(*inputs)

    for mixer in _distinct_attentions(attentions_of(name, case)):
        heads = mixer.heads, mixer.kv_heads, mixer.kv_heads
        inputs = [case.random(TOKENS, count, mixer.head_size, seed=seed) for seed, count in enumerate(heads)]
        inputs += [_sinks(case, mixer)] if mixer.sinks else []
        ours = _with_gradients(case, functools.partial(attend, mixer, True), inputs)
        expected = _with_gradients(case, functools.partial(attend, mixer, False), [t.float() for t in inputs])
        require_agreement(ours, expected, TOLERANCES[case.dtype])


def _distinct_attentions(mixers: Iterable[AttentionConfig]) -> Iterable[AttentionConfig]:
    """As the kernels see them. Each with a window also comes without, since short examples never reach it."""
    return dict.fromkeys(
        AttentionConfig(m.heads, m.kv_heads, m.head_size, window, score_cap=m.score_cap, sinks=m.sinks)
        for m in mixers
        for window in (None, m.window and _WINDOW)
    )


def _sinks(case: Case, mixer: AttentionConfig) -> Tensor:
    """They outweigh the keys of some queries, and are outweighed by those of others."""
    return 3 + case.random(1, mixer.heads, seed=3, dtype=torch.float32)[0]


def shares_prefixes(mixer: MixerConfig, used: Collection[str]) -> bool:
    """In a CUDA graph. See `attention`: the memory-efficient kernel is never given a window and a shared prefix."""
    windowed = isinstance(mixer, AttentionConfig) and mixer.window is not None
    return not (windowed and attention_kernel(cast(AttentionConfig, mixer), used) == "efficient_attention")


# Gated DeltaNet


def delta_nets(case: Case) -> list[DeltaNetConfig]:
    return [mixer for mixer in case.model.config.mixers if isinstance(mixer, DeltaNetConfig)]


def delta_rule(case: Case, fixed_shape: bool = False) -> None:
    """Fixed shapes take other kernels, which are slow to tune. So only the check of CUDA graphs asks for them."""
    batch = replace(packed_batch(), fixed_shape=fixed_shape).to(case.device)
    for mixer in delta_nets(case):
        inputs = _delta_rule_inputs(case, mixer, TOKENS)
        ours, expected = (
            _with_gradients(case, functools.partial(op, batch=batch), inputs) if case.training else [op(*inputs, batch)]
            for op in (scan.gated_delta_rule, scan.torch_delta_rule)
        )
        require_agreement(ours, expected, TOLERANCES[case.dtype])


def _delta_rule_inputs(case: Case, mixer: DeltaNetConfig, tokens: int) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The decay is slow, so that a wrong state shows long after a chunk's start."""
    q, k = (case.random(tokens, mixer.key_heads, mixer.key_size, seed=seed) for seed in (0, 1))
    v, beta = case.random(tokens, mixer.value_heads, mixer.value_size, seed=2), case.random(tokens, mixer.value_heads)
    return q, k, v, -0.02 * case.random(*beta.shape, seed=3, dtype=torch.float32).abs(), beta.sigmoid()


# Matmuls and the loss


def cross_entropy(case: Case) -> None:
    config, head = case.model.config, case.model.head
    targets = torch.tensor([0, config.vocab_size // 2, config.vocab_size - 1]).to(case.device)
    bias = None if head.bias is None else case.random(1, config.vocab_size, seed=1)[0]
    results = []
    for kernel in (log_probs.softmax_gradient_, log_probs.softmax_gradient_reference_):
        logits = case.random(len(targets), config.vocab_size, scale=4)
        results.append((kernel(logits, targets, bias, config.logit_cap), logits))
    require_agreement(results[0], results[1], TOLERANCES[case.dtype])


def float32_gradients(case: Case) -> None:
    d_y, x = case.random(TOKENS, case.model.config.width), case.random(TOKENS, 16, seed=1)
    require_agreement([weight_gradient(d_y, x, 2.0)], [2 * weight_gradient_reference(d_y, x)], TOLERANCES[case.dtype])


def quantised_layers(case: Case) -> list[LoRALinear]:
    return list({layer.quant_format: layer for layer in linear_layers(case.model) if layer.quant_format}.values())


def dequantise(case: Case) -> None:
    for layer in quantised_layers(case):
        assert layer.quant_format is not None
        packed, tables = random_weight(case, layer, DISTINCT_ROWS), random_tables(case, layer)
        ours, expected = (packed.new_empty(len(packed), layer.inputs, dtype=case.dtype) for _ in range(2))
        dequantise_into(packed, layer.quant_format, tables, 0, ours)
        dequantise_reference(packed, layer.quant_format, tables, 0, expected)
        require_agreement([ours], [expected], TOLERANCES[torch.float32] + torch.finfo(case.dtype).eps)


def eight_bit_matmul(case: Case) -> None:
    for layer in _distinct(layer for layer in linear_layers(case.model) if layer.arithmetic in eight_bit.CODES):
        kind, weight = layer.arithmetic, random_weight(case, layer, len(layer.weight))
        x, d_y = (case.random(TOKENS, width) for width in (layer.inputs, len(weight)))
        xa = b = a = None
        if layer.adapted:
            lora_rank = len(layer.lora_a)
            xa = case.random(TOKENS, lora_rank, seed=1, scale=lora_rank**-0.5)
            b, a = (case.random(rows, lora_rank, seed=2) for rows in (len(weight), layer.inputs))
        ours = (
            forward_product(x, weight, xa, b, kind, False, None),
            backward_product(d_y, weight, xa, a, kind, layer.inputs, None),
        )
        expected = (
            eight_bit.forward_reference(x, weight, kind, xa, b),
            eight_bit.backward_reference(d_y, weight, kind, xa, a, layer.inputs),
        )
        require_agreement(ours, expected, TOLERANCES[torch.bfloat16])


def experts_triton(case: Case) -> None:
    set_use("grouped_mm", case.device, case.dtype, used=False)  # An earlier model may have switched it on.
    grouped_mm(case)


def grouped_mm(case: Case) -> None:
    bounds = torch.tensor([0, 0, 150, 151, TOKENS], dtype=torch.int32).to(case.device)  # For _EXPERTS of them
    for layer in _distinct(layer for layer in linear_layers(case.model) if isinstance(layer, ExpertLinear)):
        assert isinstance(layer, ExpertLinear)
        outputs = min(len(layer.weight) // layer.config.count, _EXPERT_ROWS)
        lora_rank = len(layer.lora_a) // layer.config.count if layer.adapted else 0
        lora_rank += BIAS_COLUMNS * (layer.bias is not None)
        adapter_shapes = [(lora_rank, layer.inputs), (outputs, lora_rank)] if lora_rank else []
        for rows, width in [(outputs, layer.inputs), *adapter_shapes]:
            inputs = case.random(TOKENS, width), case.random(_EXPERTS * rows, width, seed=1, scale=width**-0.5)
            ours, expected = (
                _with_gradients(case, functools.partial(op, bounds=bounds), inputs)
                for op in (grouped_matmul, grouped_matmul_reference)
            )
            require_agreement(ours, expected, TOLERANCES[case.dtype])


# Generation


def packed_matmul(case: Case) -> None:
    """The matmul that reads quantised weights directly. It has one kernel for a single token and one for a few."""
    layers = {
        (layer.quant_format, bool(layer.adapted)): layer for layer in linear_layers(case.model) if layer.quant_format
    }
    for ((quant_format, adapted), layer), tokens in itertools.product(layers.items(), (1, 3)):
        weight, tables = random_weight(case, layer, _PACKED_ROWS), random_tables(case, layer)
        xa, b = (case.random(rows, 40, seed=rows, scale=0.3) if adapted else None for rows in (tokens, len(weight)))
        inputs = case.random(tokens, layer.inputs), weight, quant_format, tables, xa, b
        ours, expected = quantised_matmul.forward(*inputs), quantised_matmul.forward_reference(*inputs)
        require_agreement([ours], [expected], TOLERANCES[case.dtype])


@torch.no_grad()
def decode(case: Case) -> None:
    config, batch = case.model.config, _decoding_batch(case)
    for mixer, angles in {block.mixer: case.model.angles_of(i) for i, block in enumerate(config.blocks)}.items():
        if isinstance(mixer, AttentionConfig):
            _rotate_and_cache(case, mixer, 0 if angles is None else angles.rotary_dim // 2, batch)
    for net in delta_nets(case):
        inputs, shape = _delta_rule_inputs(case, net, 2), (2, net.value_heads, net.key_size, net.value_size)
        states, expected_states = (case.random(*shape, dtype=torch.float32) for _ in range(2))
        expected = scan.gated_delta_step_reference(*inputs, expected_states)
        require_agreement([scan.gated_delta_step(*inputs, states)], [expected], TOLERANCES[case.dtype])
        require_agreement([states], [expected_states], TOLERANCES[case.dtype])
    gates = {(b.experts.width, b.experts.interleaved) if b.experts else (b.mlp_width, False) for b in config.blocks}
    for width, interleaved in gates if config.gated_mlp else ():
        given = case.random(2, 2 * width, scale=4), config.activation, interleaved
        expected = activation.gated_activation_reference(*given)
        require_agreement([activation.gated_activation(*given)], [expected], TOLERANCES[case.dtype])


def _rotate_and_cache(case: Case, mixer: AttentionConfig, pairs: int, batch: Batch) -> None:
    rows, heads = len(batch.tokens), [mixer.heads, mixer.kv_heads, mixer.kv_heads]
    q, k, v = case.random(rows, sum(heads), mixer.head_size).split(heads, 1)
    angles = case.random(rows, 1, pairs, seed=1, dtype=torch.float32)
    cos, sin = (angles.cos(), angles.sin()) if pairs else (None, None)
    results = []
    for op in (rotate.rotate_and_cache, rotate.rotate_and_cache_reference):
        keys, values = q.new_zeros(2, rows, mixer.kv_heads, TOKENS, mixer.head_size)
        results.append((op(q, k, v, cos, sin, keys, values, batch.positions), keys, values))
    for ours, expected in zip(*results, strict=True):
        require_agreement([ours], [expected], TOLERANCES[case.dtype])


def decode_attention(case: Case) -> None:
    batch = _decoding_batch(case)
    for mixer in _distinct_attentions(case.model.config.attentions):
        rows, size, sinks = len(batch.tokens), mixer.head_size, _sinks(case, mixer) if mixer.sinks else None
        q = case.random(rows, mixer.heads, size)
        k, v = (case.random(rows, mixer.kv_heads, TOKENS, size, seed=seed) for seed in (1, 2))
        inputs = q, k, v, batch, mixer.window, size**-0.5, mixer.score_cap, sinks
        ours, expected = attention.decode_attention(*inputs), attention.decode_attention_reference(*inputs)
        require_agreement([ours], [expected], TOLERANCES[case.dtype])


def _decoding_batch(case: Case) -> Batch:
    return Batch.of_pieces([Piece([0], past, past + 1) for past in (150, 9)]).to(case.device)


def _with_gradients(case: Case, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    y = function(*leaves)
    return [y.detach(), *torch.autograd.grad(y, leaves, case.random(*y.shape, seed=9).to(y.dtype))]


def _distinct(layers: Iterable[LoRALinear]) -> Iterable[LoRALinear]:
    return {(layer.weight.shape, len(layer.adapted)): layer for layer in layers}.values()
