"""`litlora download`."""

from pathlib import Path

from typing_extensions import Unpack

from litlora.checkpoint.folder import Checkpoint
from litlora.checkpoint.hub import Source, is_repo_id
from litlora.errors import CheckpointError, OptionError
from litlora.families import FAMILIES
from litlora.options.commands import DownloadOptions
from litlora.options.keywords import DownloadKeywords
from litlora.options.parser import check_options
from litlora.options.recipes import hub_recipes, read_recipe


def download(repo_id: str, **options: Unpack[DownloadKeywords]) -> Path | None:
    """Download the files that litlora reads of a model, and return their folder.

    Args:
        repo_id: The model's hub id.
        **options: Those of `litlora download --help`.
    """
    settings = check_options(DownloadOptions, {"repo_id": repo_id, **options})
    if settings.repo_id == "list":
        _print_list()
        return None
    if not is_repo_id(settings.repo_id):
        raise OptionError(f"{repo_id} is not a hub id. Name the model as org/name.")
    source = Source(Path(settings.checkpoint_dir).expanduser().absolute() / settings.repo_id, settings.repo_id)
    source.require_small_files(settings.access_token)
    if not (source.folder / "config.json").exists():
        raise CheckpointError(f"{repo_id} gave no config.json. Check the connection, and that it is not an adapter.")
    if not settings.tokenizer_only:
        Checkpoint.open(str(source.folder))  # Refuses an architecture before its weights are downloaded.
        source.weight_files(settings.access_token)
    print(f"{repo_id} is in {source.folder}")
    return source.folder


def _print_list() -> None:
    print(f"Any model of these architectures can be used: {', '.join(FAMILIES)}.\n\nThe recipes for --config:")
    for name, path in hub_recipes().items():
        print(f"  {name:<28}{read_recipe(path)['checkpoint_dir']}")
