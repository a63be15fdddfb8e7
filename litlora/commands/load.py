"""`litlora.load`: a model to try."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import torch

from litlora.checkpoint.adapter import CONFIG_FILE, StoredAdapter
from litlora.checkpoint.folder import Checkpoint
from litlora.checkpoint.tokenizer import Tokenizer
from litlora.errors import CheckpointError, OptionError
from litlora.model.config import Dtypes, LoRAConfig
from litlora.model.generate import generate, greedy, sample
from litlora.model.gpt import GPT
from litlora.options.parsing import PathLike
from litlora.options.run import Accelerator, Precision
from litlora.parallel.devices import Devices
from litlora.parallel.shards import assign, load_frozen
from litlora.planner.abilities import native_precision


@dataclass(frozen=True, repr=False)
class LLM:
    model: GPT
    tokenizer: Tokenizer

    def generate(
        self,
        prompt: str | list[dict[str, Any]],
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        tools: list[dict[str, Any]] | None = None,
    ) -> str:
        """Answer a user's text or a list of messages, in the format that was trained.

        At a temperature of 0 each token is the likeliest. Above it, tokens are drawn from the `top_k` likeliest, as far
        as they make up `top_p`, and `seed` fixes the draws.
        """
        if temperature < 0 or not 0 < top_p <= 1 or (top_k is not None and top_k < 1):
            raise OptionError("temperature must be at least 0, top_k at least 1, and top_p above 0 and at most 1.")
        if not (tokens := self.tokenizer.encode_prompt(prompt, tools)):
            raise OptionError("The prompt is empty, so there is nothing to continue.")
        generator = torch.Generator()
        generator.manual_seed(generator.seed() if seed is None else seed)
        draw = functools.partial(sample, temperature=temperature, top_k=top_k, top_p=top_p, generator=generator)
        answer = generate(self.model, tokens, max_new_tokens, self.tokenizer.stop_ids, draw if temperature else greedy)
        return self.tokenizer.decode(answer)


def load(
    path: PathLike,
    *,
    base_model: PathLike | None = None,
    accelerator: Accelerator = "auto",
    precision: Precision | None = None,
    access_token: str | None = None,
) -> LLM:
    """Load a run's adapter folder with its base model, or a plain model by folder or hub id.

    Args:
        base_model: Where the adapter's base model is, if it has moved since the run.
    """
    for name, value, allowed in (("accelerator", accelerator, Accelerator), ("precision", precision, Precision)):
        if value is not None and value not in get_args(allowed):
            raise OptionError(f"{name} is {value!r}, but must be one of {', '.join(get_args(allowed))}.")
    device = torch.device(Devices.choose(accelerator).type)
    folder = Path(path).expanduser()
    if (folder / "final" / CONFIG_FILE).exists():
        folder = folder / "final"
    adapter = StoredAdapter.open(folder) if (folder / CONFIG_FILE).exists() else None
    checkpoint = _open_base(path, adapter, base_model, access_token).with_weights(access_token)
    trained_format = adapter is not None and (folder / "tokenizer.json").exists()
    tokenizer = Tokenizer.from_folder(folder if trained_format else checkpoint.source.folder)

    lora = LoRAConfig() if adapter is None else adapter.lora_config(checkpoint)
    model = checkpoint.empty_model(lora, Dtypes.of(precision or native_precision(device)))
    values = {} if adapter is None else adapter.values(model, checkpoint)
    load_frozen(model, checkpoint, device)
    assign(model, values)
    return LLM(model, tokenizer)


def _open_base(path: PathLike, adapter: StoredAdapter | None, base: PathLike | None, token: str | None) -> Checkpoint:
    if adapter is None and base is not None:
        raise OptionError(f"base_model was given, but {path} is not an adapter: it has no {CONFIG_FILE}.")
    if adapter is None or base is not None:
        return Checkpoint.open(str(base or path), token)
    try:
        return Checkpoint.open(str(adapter.base_model), token, adapter.revision)
    except CheckpointError as error:
        raise CheckpointError(f"{error} That is the base model of {path}. If it has moved, pass base_model.") from None
