"""Published quantised checkpoints: one reader per format, each of which turns a module's tensors into packed rows."""

import re
from pathlib import Path

from litlora.checkpoint.files import read_json
from litlora.checkpoint.quantised.awq import AWQ
from litlora.checkpoint.quantised.bnb import BitsAndBytes
from litlora.checkpoint.quantised.fp8 import FP8
from litlora.checkpoint.quantised.gptq import GPTQ
from litlora.checkpoint.quantised.scheme import Scheme
from litlora.checkpoint.weights import GPTQ_CONFIG_FILE
from litlora.errors import CheckpointError
from litlora.families.family import Settings, Unsupported

_SCHEMES: dict[str, type[Scheme]] = {"gptq": GPTQ, "awq": AWQ, "bitsandbytes": BitsAndBytes, "fp8": FP8}


def read_scheme(folder: Path, config: Settings) -> Scheme | None:
    """None for a checkpoint that is not quantised."""
    settings = config.get("quantization_config")
    if not settings and (folder / GPTQ_CONFIG_FILE).exists():
        settings = {"quant_method": "gptq"} | read_json(folder / GPTQ_CONFIG_FILE)
    if not settings:
        return None
    method = "bitsandbytes" if settings.get("load_in_4bit") else settings.get("quant_method")
    try:
        if method not in _SCHEMES:
            raise Unsupported(f"the quant_method '{method}'")
        return _SCHEMES[method](settings)
    except (Unsupported, re.error) as error:
        raise CheckpointError(
            f"{folder} is quantised with {error}, which litlora can't read. Use a GPTQ, AWQ, bitsandbytes NF4 or "
            "block-scaled FP8 version of the model, or the unquantised one with --quantize nf4."
        ) from None
