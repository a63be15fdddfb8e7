"""`litlora merge_lora`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from litlora.adapters.folding import fold
from litlora.checkpoint.side_files import write_config, write_tokenizer
from litlora.checkpoint.write import write_shards
from litlora.commands.load import load
from litlora.errors import LitLoRAError
from litlora.export.card import hub_id, model_card
from litlora.export.changes import Changes, open_adapter
from litlora.export.check import Drift, check_sequences
from litlora.export.merge import Merge, stored_dtype
from litlora.export.ollama import ollama_instructions, write_for_servers
from litlora.export.staging import choose_out_dir, staged
from litlora.inference.llm import LLM
from litlora.inference.source import ModelSource
from litlora.model.config import Dtypes
from litlora.options.commands import MergeOptions
from litlora.options.inference import ModelOptions
from litlora.options.keywords import MergeKeywords
from litlora.options.parser import PathLike, check_options
from litlora.output import unfailing_output
from litlora.parallel.devices import Devices

_POSITIONS = 32  # At the end of each example, where its answer is


@dataclass(frozen=True)
class Merged:
    out_dir: Path
    drift: Drift | None  # None without the check


@unfailing_output()
def merge_lora(checkpoint_dir: PathLike, **options: Unpack[MergeKeywords]) -> Merged:
    """Write an adapter and its base model as one Hugging Face folder, and check that it predicts as they do.

    Args:
        checkpoint_dir: A run's folder, or an adapter's.
        **options: Those of `litlora merge_lora --help`.
    """
    settings = check_options(MergeOptions, {"checkpoint_dir": checkpoint_dir, **options})
    token = settings.access_token
    Devices.choose(settings.accelerator)
    source, adapter = open_adapter(checkpoint_dir, settings.base_model, token)
    base = source.checkpoint.source
    out_dir = choose_out_dir(settings.out_dir, "merged", adapter.folder, base.folder)
    Changes.of(*fold(adapter, source.checkpoint))  # What doesn't fit is refused before the weights are downloaded.
    checkpoint = source.checkpoint.with_weights(token)
    rest, changed = fold(adapter, checkpoint)
    changes = Changes.of(rest, changed)
    adapter.require_base(checkpoint)
    source = replace(source, adapter=replace(adapter, base_digest=None))  # So that the check does not say it again
    quantize = source.quantize if settings.base_weights == "trained" else None
    dtype = Dtypes.of(settings.precision).weights if settings.precision else stored_dtype(checkpoint)
    merge = Merge(changed, changes, quantize, dtype)
    tensors = merge.tensors()

    size = sum(tensor.nbytes for tensor in tensors)
    with staged(out_dir, size) as folder:
        print(f"Merging {adapter.folder} into {base.name}")
        if quantize:
            print(f"The base weights are first rounded as in training, which used --quantize {quantize}.")
        print(f"Writing {size / 1e9:.2f} GB of {str(dtype).removeprefix('torch.')} weights.")
        write_config(folder, base, merge.dtype, merge.tied_head, merge.vocab_size)
        write_tokenizer(folder, base, source.tokenizer, token, adapter.folder)
        write_for_servers(folder, source)
        source.write_reading(folder)
        write_shards(folder, tensors)
        drift = _check(folder, source, quantize, settings) if settings.check else None
        card = model_card("merged", adapter.folder, hub_id(adapter.base_model), drift.divergence if drift else None)
        (folder / "README.md").write_text(card, encoding="utf-8")
    print(f"The merged model is in {out_dir}")
    print(ollama_instructions(out_dir))
    return Merged(out_dir, drift)


def _check(merged: Path, source: ModelSource, quantize: str | None, settings: MergeOptions) -> Drift:
    """In float32, so that only the weights differ, and a block at a time, so that no full model is in memory."""
    sequences, origin = check_sequences(source)
    low_memory: dict[str, Any] = {"precision": "32-true", "stream_layers": True, "accelerator": settings.accelerator}
    unmerged = low_memory | {"checkpoint_dir": settings.checkpoint_dir, "quantize": quantize or "none"}
    with LLM(source, check_options(ModelOptions, unmerged | {"access_token": settings.access_token})) as model:
        tuned, before = model.logits(sequences, _POSITIONS), model.base.logits(sequences, _POSITIONS)
    with load(merged, **low_memory) as model:
        drift = Drift.between(tuned, model.logits(sequences, _POSITIONS), before)
    limit = settings.max_drift or drift.default_limit
    divergence = f"KL divergence from the adapter is {drift.divergence:.1e} per token (limit {limit:.1e})"
    agreement = f"The top token is the same at {drift.agreement:.1%} of {drift.tokens} positions in {origin}."
    if not drift.divergence <= limit:
        raise LitLoRAError(
            "Merge check failed: the merged model does not predict as the adapter does, so it was not kept. "
            f"Its {divergence}. {agreement} Merge with --precision 32-true, or accept this with a higher --max_drift."
        )
    print("Merge check passed: the merged model predicts as the adapter does.")
    print(f"  Its {divergence}.\n  The base model's, for comparison, is {drift.effect:.1e}.\n  {agreement}")
    return drift
