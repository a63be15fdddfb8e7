"""The options of `litlora download`."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class DownloadOptions:
    """What to download, and where."""

    repo_id: str
    """The model's hub id, as org/name. `list` prints the architectures, and the recipes with their models."""
    checkpoint_dir: str = "checkpoints"
    """The files go to org/name inside this folder. Those that are there already are kept."""
    tokenizer_only: bool = False
    """Leave out the weights. The rest is enough to plan a run, or to train from random weights."""
    access_token: str | None = field(default=None, repr=False)
    """A Hugging Face token for gated models. Unset, `HF_TOKEN` or the stored login."""
