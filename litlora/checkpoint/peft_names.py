"""Which tensors of a PEFT adapter each of our trained parameters is made of."""

from collections.abc import Iterator

from litlora.checkpoint.folder import Checkpoint
from litlora.model.gpt import GPT

PREFIX = "base_model.model."
TOKEN_ROWS = "token_adapter.trainable_tokens_delta"  # Whole rows, despite the name


def layer_tensors(model: GPT, checkpoint: Checkpoint) -> Iterator[tuple[str, dict[str, int]]]:
    """Each parameter's name, with the names and row counts of the PEFT tensors that it stacks."""
    for name, layer in model.adapted_layers().items():
        modules = {PREFIX + checkpoint.peft_module(name, part): rows for part, rows in layer.adapted.items()}
        yield f"{name}.lora_a", {f"{module}.lora_A.weight": layer.rank for module in modules}
        yield f"{name}.lora_b", {f"{module}.lora_B.weight": rows for module, rows in modules.items()}
        if layer.magnitude is not None:
            yield f"{name}.magnitude", {f"{module}.lora_magnitude_vector": rows for module, rows in modules.items()}


def token_modules(checkpoint: Checkpoint) -> dict[str, str]:
    """Our name of the module that each parameter of trained tokens has rows for. A tied head follows the embedding."""
    return {"tokens.inputs": "embedding"} | ({} if checkpoint.config.tied_head else {"tokens.outputs": "head"})


def peft_tensors(model: GPT, checkpoint: Checkpoint) -> Iterator[tuple[str, dict[str, int]]]:
    yield from layer_tensors(model, checkpoint)
    for name, module in token_modules(checkpoint).items() if model.lora.tokens else ():
        yield name, {f"{PREFIX}{checkpoint.peft_module(module)}.{TOKEN_ROWS}": len(model.lora.tokens)}
