"""From what the user named (rows, files, a folder, an archive, a URL or a hub dataset) to the data of each split."""

import fcntl
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from http.client import HTTPException
from pathlib import Path, PurePath, PurePosixPath
from urllib.request import urlopen

from litlora.data.archives import archive_members, container_of
from litlora.data.dataset import Dataset
from litlora.data.excel_reader import known_sheets
from litlora.data.folders import listed, sort_into_splits, walk
from litlora.data.readers import ENDINGS, format_of
from litlora.data.schema import Recognizer
from litlora.data.stats import count_of, wrapped
from litlora.errors import DataError
from litlora.options.data import DataOptions, rows_by_option

_TIMEOUT_SECONDS = 60
DEMO = Path(__file__).with_name("demo.jsonl")
_HUB_DATASET = re.compile(r"(?:hf://datasets/)?(\w[\w.-]*/\w[\w.-]*)(?:/(.*))?")


@dataclass
class Splits:
    train: list[Path] = field(default_factory=list)
    val: list[Path] = field(default_factory=list)
    test: list[Path] = field(default_factory=list)
    train_ends: list[int] = field(default_factory=list)  # How many of `train` there are after each named path
    left_out: dict[PurePath, str] = field(default_factory=dict)  # With the reason
    options: DataOptions = field(default_factory=DataOptions)  # They may name the fields that mark a workbook's sheet.

    def notes(self) -> list[str]:
        used, by_reason = {*self.train, *self.val, *self.test}, defaultdict(list)
        for file, reason in self.left_out.items():
            if file not in used:  # It may have been named as well.
                by_reason[reason].append(file)
        return [
            wrapped(f"Left out {count_of(len(files), 'file')} ({why}): {listed(files)}.")
            for why, files in by_reason.items()
        ]

    def add(self, path: Path, split: str) -> None:
        """A file, or what a folder or an archive holds."""
        if path.is_dir():
            files, left_out = walk(path)
            self.left_out |= {path / file: reason for file, reason in left_out.items()}
            self.add_listed(files, path, split, path.joinpath)
        elif format_of(archive := container_of(path) or path) != "zip" or (archive != path and _is_file(path)):
            getattr(self, split).append(self._sheet_of(path) if format_of(path) == "xlsx" else path)
        else:
            inside = PurePosixPath(path.relative_to(archive).as_posix())
            members = [file.relative_to(inside) for file in archive_members(archive) if file.is_relative_to(inside)]
            if len(members) == 1 and _is_file(members[0]):  # It is only compressed, so its name gives no split.
                self.add(path / members[0], split)
            else:
                self.add_listed(members, path, split, path.joinpath)

    def add_listed(
        self, files: Iterable[PurePath], folder: PurePath, wanted: str, fetch: Callable[[PurePath], Path]
    ) -> None:
        chosen, left_out = sort_into_splits(files, str(folder), wanted, fetch)
        self.left_out |= {folder / file: reason for file, reason in left_out.items()}
        for split, members in chosen.items():
            targets = set()
            for file in members:
                path = fetch(file)
                if path.resolve() in targets:
                    self.left_out[folder / file] = "the same file as another, through a link"
                else:
                    targets.add(path.resolve())
                    self.add(path, split)

    def _sheet_of(self, workbook: Path) -> Path:
        """The only sheet with a known header. The reader takes a lone sheet as it is, and asks about any other."""
        sheets = known_sheets(workbook, Recognizer(self.options).is_schema)
        if len(sheets) == 1 or sum(sheets.values()) != 1:
            return workbook
        others = [workbook / title for title, is_known in sheets.items() if not is_known]
        self.left_out |= dict.fromkeys(others, "a sheet with no known header")
        return workbook / max(sheets, key=sheets.__getitem__)


def find_datasets(
    options: DataOptions, rows: object | None, access_token: str | None, limit: int | None = None
) -> tuple[list[Dataset], list[str]]:
    """The training data, the validation data if it is given apart, and notes. `rows` replace the options' paths."""
    given, notes, splits = rows_by_option(rows), [], Splits()
    if "path" in given:
        train = Dataset.in_memory(given["path"], options)
    elif options.path is None:
        train = Dataset.of_files([DEMO], replace(options, encoding=None), "the demo set")
        notes.append("No data was given, so this run uses a small model-written demo set. Give yours with --data FILE.")
    else:
        if options.url:
            _download_if_absent(options.url, Path(str(options.path)).expanduser())
        splits = find_files(options.path, "train", access_token, options)
        train = replace(Dataset.of_files(splits.train, options), path_ends=splits.train_ends)
    datasets = [replace(train, limit=limit)]

    if options.val_split_fraction == 0 or options.val_path is not None or "val_path" in given:
        why = "validation is off" if options.val_split_fraction == 0 else "--data.val_path takes its place"
        splits.left_out |= dict.fromkeys(splits.val, why)
        splits.val = []
    if options.val_path is not None:
        named = find_files(options.val_path, "val", access_token, options)
        splits.val, splits.left_out = named.val, splits.left_out | named.left_out
    if "val_path" in given:
        datasets.append(Dataset.in_memory(given["val_path"], options, "The validation data"))
    elif splits.val:
        datasets.append(Dataset.of_files(splits.val, options))
        if options.val_split_fraction:
            notes.append("The data has a validation split, which is used in place of --data.val_split_fraction.")
    return datasets, notes + splits.notes()


def find_files(
    paths: str | list[str], wanted: str, access_token: str | None, options: DataOptions | None = None
) -> Splits:
    """A file that is named outright, or that has no split in its name, belongs to the `wanted` split."""
    splits = Splits(options=options or DataOptions())
    for name in [paths] if isinstance(paths, str) else paths:
        path = Path(name).expanduser()
        try:
            if is_local(name):
                splits.add(path, wanted)
            elif (hub := _HUB_DATASET.fullmatch(name)) and (name.startswith("hf://") or not _looks_local(path)):
                _download(splits, name, hub[1], hub[2] or "", wanted, access_token, splits.options.download_dir)
            else:
                raise DataError(f"There is no file or folder {name}. Check the path: it is read from {Path.cwd()}.")
        except OSError as error:
            raise DataError(
                f"Can't read {error.filename or name}: {error.strerror or error}. Check the path and its permissions."
            ) from None
        splits.train_ends.append(len(splits.train))
    return splits


def is_local(name: str) -> bool:
    """Whether it is on this machine, perhaps inside an archive or a workbook."""
    path = Path(name).expanduser()
    return path.exists() or format_of(container_of(path) or PurePath()) in ("zip", "xlsx")


def _download_if_absent(url: str, path: Path) -> None:
    if path.exists():
        return
    if format_of(path) is None:  # A recipe from elsewhere must not be able to write just any file.
        raise DataError(f"data.url would be saved as {path}. Give data.path one of the endings {ENDINGS}.")
    partial = path.with_name(f"{path.name}.litlora-partial")  # If the process is killed, the next try overwrites it.
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("ab") as file:
            with suppress(OSError):  # Under torchrun every rank comes here. Some file systems have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
            if path.exists():
                return
            file.truncate(0)
            with urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
                shutil.copyfileobj(response, file)
                if response.length:  # Reading in chunks does not raise when the connection ends early.
                    raise ConnectionError
            file.flush()
            os.replace(partial, path)
    except (OSError, ValueError, HTTPException) as error:
        cause = getattr(error, "strerror", None) or getattr(error, "reason", type(error).__name__)
        raise DataError(
            f"There is no {path}, and it can't be downloaded from data.url ({cause}). "
            "Check the connection, put the file there yourself, or name other data with --data FILE."
        ) from None
    finally:
        with suppress(OSError):
            partial.unlink()


def _is_file(path: PurePath) -> bool:
    """Whether a path inside an archive is a data file or a workbook's sheet, and not a folder."""
    if format_of(path) == "zip":
        raise DataError(f"{path} is an archive inside an archive. Unpack the outer one.")
    return format_of(path) is not None or format_of(path.parent) == "xlsx"


def _looks_local(path: Path) -> bool:
    return format_of(path) is not None or Path(path.parts[0]).exists()


def _download(
    splits: Splits, name: str, repository: str, inside: str, wanted: str, token: str | None, cache: str | None
) -> None:
    import huggingface_hub

    def fetch(file: PurePath) -> Path:
        path = str(inside / file)
        return Path(
            huggingface_hub.hf_hub_download(repository, path, repo_type="dataset", token=token, cache_dir=cache)
        )

    try:
        listing = [
            PurePosixPath(file)
            for file in huggingface_hub.list_repo_files(repository, repo_type="dataset", token=token)
        ]
        if PurePosixPath(inside) in listing:
            splits.add(fetch(PurePosixPath()), wanted)
        else:
            files = [file.relative_to(inside) for file in listing if file.is_relative_to(inside)]
            splits.add_listed(files, PurePosixPath(repository, inside), wanted, fetch)
    except DataError:
        raise
    except Exception as error:  # The hub's errors come from whichever HTTP library its version uses.
        # Only the error's type is shown, because its text can hold a signed address.
        raise DataError(
            f"There is no file or folder {name}, and the hub dataset {repository} can't be downloaded "
            f"({type(error).__name__}). Check the name and the network. For a private or gated dataset, "
            "accept its terms and set HF_TOKEN."
        ) from None
