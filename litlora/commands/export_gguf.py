"""`litlora export_gguf`."""

import importlib.util
import shlex
from pathlib import Path

from typing_extensions import Unpack

from litlora.adapters.peft import WEIGHTS_FILE
from litlora.chat_format.served_template import TEMPLATE_FILE, served_template
from litlora.chat_format.tokenizer import Tokenizer
from litlora.errors import OptionError
from litlora.export.card import hub_id, model_card
from litlora.export.changes import Changes, open_adapter
from litlora.export.gguf_adapter import has_fused_form, refuse_what_gguf_lacks, write_gguf
from litlora.export.staging import choose_out_dir, staged
from litlora.inference.source import ModelSource
from litlora.options.commands import GGUFOptions
from litlora.options.keywords import GGUFKeywords
from litlora.options.parser import PathLike, check_options
from litlora.output import unfailing_output

_ADAPTER, _FUSED_ADAPTER = "adapter.gguf", "adapter-fused.gguf"


@unfailing_output()
def export_gguf(checkpoint_dir: PathLike, **options: Unpack[GGUFKeywords]) -> Path:
    """Write a folder with the adapter as GGUF and its chat template, for llama.cpp, and return its path.

    Args:
        checkpoint_dir: A run's folder, or an adapter's. The base model's weights are not read.
        **options: Those of `litlora export_gguf --help`.
    """
    settings = check_options(GGUFOptions, {"checkpoint_dir": checkpoint_dir, **options})
    if importlib.util.find_spec("gguf") is None:
        raise OptionError("export_gguf needs the gguf package. Install it with `pip install 'litlora[gguf]'`.")
    source, adapter = open_adapter(checkpoint_dir, settings.base_model, settings.access_token)
    checkpoint, tokenizer = source.checkpoint, source.tokenizer
    changes = Changes.of(adapter, checkpoint)
    refuse_what_gguf_lacks(changes, checkpoint)
    out_dir = choose_out_dir(settings.out_dir, "gguf", adapter.folder, checkpoint.source.folder)
    texts = {
        TEMPLATE_FILE: served_template(tokenizer, source.data_options({}).response_marker),
        "README.md": model_card("gguf", adapter.folder, hub_id(adapter.base_model)),
    }
    with staged(out_dir, (adapter.folder / WEIGHTS_FILE).stat().st_size) as folder:
        write_gguf(folder / _ADAPTER, changes, checkpoint)
        if has_fused_form(changes, checkpoint):
            write_gguf(folder / _FUSED_ADAPTER, changes, checkpoint, fused=True)
        for name, text in texts.items():
            (folder / name).write_text(text, encoding="utf-8")
    print(_instructions(out_dir, source, adapter.folder))
    return out_dir


def _instructions(folder: Path, source: ModelSource, adapter: Path) -> str:
    base, tokenizer = source.checkpoint.source, source.tokenizer
    server = ["llama-server", "-m", "base.gguf", "--lora", str(folder / _ADAPTER)]
    server += ["--jinja", "--chat-template-file", str(folder / TEMPLATE_FILE)]
    if tokenizer.eos != Tokenizer.from_folder(base.folder).eos:
        server += ["--override-kv", f"tokenizer.ggml.eos_token_id=int:{tokenizer.backend.token_to_id(tokenizer.eos)}"]
    lines = [
        f"The adapter of {adapter} is in {folder}",
        f"To serve it, convert {base.name} to base.gguf and run:",
        f"  {shlex.join(server)}",
        "Ollama does not load adapters. For Ollama, run `litlora merge_lora`.",
    ]
    if (folder / _FUSED_ADAPTER).exists():
        lines.append(f"If llama.cpp says that a tensor does not exist in the base model, use {_FUSED_ADAPTER}.")
    if source.quantize or source.checkpoint.scheme:
        lines.append("The adapter was trained on quantised weights, which differ from those in base.gguf.")
        lines.append("To keep the weights that it was trained on, run `litlora merge_lora`.")
    return "\n".join(lines)
