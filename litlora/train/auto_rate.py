"""`optimizer.lr: auto`. tutorials/optimizer.md says what the rule was fitted to, and how it compares with others'."""

import hashlib
import math
from dataclasses import replace

import torch

from litlora.checkpoint.folder import WeightedCheckpoint
from litlora.checkpoint.storage import Weight, packable_layers
from litlora.data.batches import count_steps
from litlora.data.examples import Examples
from litlora.errors import OptionError
from litlora.model.config import Dtypes, GPTConfig, LoRAConfig
from litlora.objectives import objective_of
from litlora.options.run import FinetuneOptions, method_defaults

_SAMPLED_WEIGHTS, _SAMPLED_ROWS = 64, 64


def with_chosen_optimizer(options: FinetuneOptions, checkpoint: WeightedCheckpoint, train: Examples) -> FinetuneOptions:
    """With the optimizer's name and a number for its rate, so that the recipe that a run saves repeats it."""
    rate = options.optimizer.lr
    if rate == "auto":
        rate = _auto_rate(options, checkpoint, train)
    return replace(options, optimizer=replace(options.optimizer, name=options.optimizer_name, lr=rate))


def _auto_rate(options: FinetuneOptions, checkpoint: WeightedCheckpoint, train: Examples) -> float:
    if options.method == "full":
        return method_defaults(options.method, options.random_weights)["optimizer.lr"]
    steps = count_steps(train, options.train)
    epochs = steps / math.ceil(train.epoch_rows / options.train.global_batch_size)
    objective = objective_of(options)
    epochs = 1 if objective.data == "prompts" else epochs  # Fresh samples can't be learned by heart.
    rate = weight_scale(checkpoint) * relative_rate(checkpoint.config, options.lora_r, steps, epochs)
    rate *= objective.rate_factor
    if options.optimizer_name == "adamw":  # Unlike the spectral optimizer's, its steps grow with the adapter's scale.
        scale = LoRAConfig(
            rank=options.lora_r, alpha=options.lora_alpha or options.lora_r, rank_stabilised=options.lora_rslora
        ).scale
        rate *= adamw_per_spectral(checkpoint.config.width) / scale
    return float(f"{rate:.2g}")  # So that the rate that is printed is the rate that is used


def relative_rate(config: GPTConfig, rank: int, steps: int, epochs: float) -> float:
    """The spectral optimizer's peak rate, as a multiple of `weight_scale`."""
    # A weight's norm grows with the width, and all layers move at once.
    shape = math.sqrt(config.width / config.layers)
    # At the best rate for one epoch, further epochs learn the rows by heart. Past five, that is probably the aim.
    repeats = min(max(epochs, 1), 5) ** -1.25
    return 0.15 * shape * (16 / max(rank, 8)) ** 0.2 * (16 / max(steps, 16)) ** 0.3 * repeats


def adamw_per_spectral(width: int) -> float:
    """The rate at which AdamW does best, for each unit of the spectral optimizer's."""
    return 0.75 / math.sqrt(width)


def weight_scale(checkpoint: WeightedCheckpoint) -> float:
    """The median RMS of the layers' frozen matrices, from a sample of the files. No layout or `quantize` changes it."""
    model = checkpoint.empty_model(LoRAConfig(), Dtypes())
    stored = dict(checkpoint.stored_parameters(model))
    weights = [weight for name, _ in packable_layers(model) for weight in stored[f"{name}.weight"]]
    # By a hash, because every nth may be the same projection in each block.
    weights.sort(key=lambda weight: hashlib.sha256(weight.name.encode()).digest())
    scales = torch.tensor([_rms(weight) for weight in weights[:_SAMPLED_WEIGHTS]], dtype=torch.float64)
    if not scales.any():
        raise OptionError("optimizer.lr is auto, but the model's weights, which it follows, are zero. Give a rate.")
    scales = scales[scales != 0]  # As in layers that were added to a model, or pruned
    return scales.nanmedian().nan_to_num(posinf=0).item()  # The loop explains weights that are not finite.


def _rms(weight: Weight) -> float:
    first = max(0, (weight.shape[0] - _SAMPLED_ROWS) // 2)
    return weight.rows(first, min(first + _SAMPLED_ROWS, weight.shape[0])).double().square().mean().sqrt().item()


def describe_optimizer(options: FinetuneOptions, is_auto: bool) -> str:
    name = {"adamw": "AdamW", "spectral": "spectral"}[options.optimizer_name]
    rate = f"learning rate {options.optimizer.lr:g}{' (auto)' * is_auto}"
    return f"Optimizer: {name}, {rate}, {options.train.lr_schedule} schedule"
