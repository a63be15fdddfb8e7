"""Published quantised checkpoints: one reader per format, each of which turns a module's tensors into packed rows."""

import re
from pathlib import Path

from litlora.checkpoint.quantised.awq import AWQ
from litlora.checkpoint.quantised.bnb import BitsAndBytes
from litlora.checkpoint.quantised.compressed import CompressedTensors
from litlora.checkpoint.quantised.fp4 import MXFP4
from litlora.checkpoint.quantised.fp8 import FP8
from litlora.checkpoint.quantised.gptq import GPTQ
from litlora.checkpoint.quantised.modelopt import ModelOpt
from litlora.checkpoint.quantised.scheme import Scheme
from litlora.checkpoint.tensors import GPTQ_CONFIG_FILE
from litlora.errors import CheckpointError
from litlora.families.family import Settings, Unsupported
from litlora.files import read_json

_SCHEMES: dict[str, type[Scheme]] = {
    "gptq": GPTQ,
    "awq": AWQ,
    "bitsandbytes": BitsAndBytes,
    "fp8": FP8,
    "fbgemm_fp8": FP8,
    "mxfp4": MXFP4,
    "compressed-tensors": CompressedTensors,
}
CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")


def read_scheme(folder: Path, config: Settings) -> Scheme | None:
    """None for a checkpoint that is not quantised."""
    sections = (config, config.get("text_config") or {})
    settings = next((s[key] for s in sections for key in CONFIG_KEYS if s.get(key)), None) or _side_settings(folder)
    if not settings:
        return None
    method = "bitsandbytes" if settings.get("load_in_4bit") else settings.get("quant_method")
    try:
        if str(method).startswith("modelopt") or "quant_algo" in settings:
            return ModelOpt(settings)
        if method is None and "bits" in settings:
            raise Unsupported("a format that names no quant_method, such as MLX's")
        if method not in _SCHEMES:
            raise Unsupported(f"the quant_method '{method}'")
        return _SCHEMES[method](settings)
    except (Unsupported, re.error) as error:
        raise CheckpointError(
            f"{folder} is quantised with {error}, which litlora can't read. Use a GPTQ, AWQ, bitsandbytes NF4, "
            "FP8, NVFP4 or MXFP4 version of the model, or the unquantised one with --quantize nf4."
        ) from None


def _side_settings(folder: Path) -> Settings | None:
    """Some tools leave config.json as it was, and write a file of their own."""
    gptq, modelopt, awq = (
        read_json(folder / name) if (folder / name).exists() else None
        for name in (GPTQ_CONFIG_FILE, "hf_quant_config.json", "quant_config.json")
    )
    if gptq is not None:
        return {"quant_method": "gptq"} | gptq
    if modelopt and (settings := modelopt.get("quantization", modelopt)).get("quant_algo"):  # Not just the KV cache
        return settings
    if awq and "w_bit" in awq:
        return awq | {"quant_method": "awq", "bits": awq["w_bit"], "group_size": awq.get("q_group_size", 128)}
    return None
