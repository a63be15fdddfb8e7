"""`litlora upload`."""

from pathlib import Path

from tqdm import tqdm
from typing_extensions import Unpack

from litlora.adapters.peft import CONFIG_FILE
from litlora.checkpoint.hub import is_repo_id
from litlora.errors import OptionError
from litlora.export.card import ASKED_WITH, public_recipe
from litlora.export.publish import files_to_send, send
from litlora.options.commands import UploadOptions
from litlora.options.keywords import UploadKeywords
from litlora.options.parser import PathLike, check_options
from litlora.output import unfailing_output
from litlora.runs.folder import RECIPE_FILE, trained_folder


@unfailing_output()
def upload(checkpoint_dir: PathLike, repo_id: str, **options: Unpack[UploadKeywords]) -> str | None:
    """Put an adapter, a merged model or a GGUF adapter on the hub, and return its address.

    Args:
        checkpoint_dir: The model's folder. An `out_dir` serves if it holds one run.
        **options: Those of `litlora upload --help`. The repository is private unless `private=False`.
    """
    settings = check_options(UploadOptions, {"checkpoint_dir": checkpoint_dir, "repo_id": repo_id, **options})
    for name in (settings.repo_id, settings.base_model_id):
        if name is not None and not is_repo_id(name):
            raise OptionError(f"{name!r} is not a hub id. Write it as org/name, in letters, digits, '-', '_' and '.'.")
    folder = trained_folder(settings.checkpoint_dir, publishing=True)
    files = files_to_send(folder.resolve(), settings.base_model_id)

    print(f"From {folder}, for the {'private' if settings.private else 'public'} repository {settings.repo_id}:")
    for name, content in files.items():
        size = content.stat().st_size if isinstance(content, Path) else len(content)
        print(f"  {name} ({tqdm.format_sizeof(size, 'B')})")
    for name, text in public_recipe(folder).get("data", {}).items():
        if name in ASKED_WITH:
            print(f"{RECIPE_FILE} holds data.{name}: {text!r:.300}")
    if isinstance(config := files.get(CONFIG_FILE), bytes) and b'"base_model_name_or_path": null' in config:
        print("The base model is a local folder, so the upload does not name it.")
        print("If it is on the hub, name it with --base_model_id.")
    if settings.dry_run:
        if isinstance(card := files["README.md"], bytes):
            print(f"\n{card.decode()}\nNothing was sent.")
        return None
    address = send(files, settings.repo_id, settings.private, settings.overwrite, settings.access_token)
    print(f"Uploaded to {address}")
    return address
