"""Outputs that appear whole or not at all."""

import re
import shutil
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from polars_calib.errors import InputError
from polars_calib.storage.access import DEFAULT_ACCESS, Access, is_remote
from polars_calib.storage.object_stores import Bucket
from polars_calib.storage.table_formats import local_table_among

PART_NAME = re.compile(r"part-\d+(-\d+)?\.parquet")  # the only files that a clean-up may delete from an object store


class _Drafts:
    """The unfinished outputs of this process, so that an interrupted command can clear them away from any thread."""

    def __init__(self) -> None:
        self.swapping = threading.Lock()  # held while an output takes the place of an old one
        self._removals: list[Callable[[], Any]] = []

    @contextmanager
    def removing(self, remove: Callable[[], Any]) -> Iterator[None]:
        """Call `remove` when the block ends, however it does."""
        self._removals.append(remove)
        try:
            yield
        finally:
            remove()
            self._removals.remove(remove)

    def abandon(self) -> None:
        """Remove every draft, and let no other output appear. The process must then exit."""
        self.swapping.acquire()
        for remove in self._removals.copy():
            remove()


drafts = _Drafts()


def read_bytes(path: str | Path, most: int | None = None) -> bytes:
    if is_remote(path):
        return Bucket(path, DEFAULT_ACCESS).read(str(path), most=most)
    with Path(path).expanduser().open("rb") as stream:
        return stream.read(most)


def _resolved(path: str | Path) -> Path:
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise InputError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    table = local_table_among(target.parents)
    if table is not None:
        raise InputError(f"Cannot write {path}: it lies in the {table.format} table {table.folder}, which would break.")
    return target


def _beside(target: Path) -> Path:
    return target.with_name(f".{uuid.uuid4().hex[:12]}.draft")


@contextmanager
def publishing(path: str | Path) -> Iterator[Path]:
    """A local file to write, which becomes `path` if the block ends well."""
    if is_remote(path):
        yield from _remote_file(path)
        return
    target = _resolved(path)
    if target.exists() and not target.is_file():
        raise InputError(f"Cannot write {path}: it exists and is not a file.")
    draft = _beside(target)
    with drafts.removing(partial(draft.unlink, missing_ok=True)):
        draft.touch()
        if target.exists():
            shutil.copymode(target, draft)  # before any row is in it
        yield draft
        with drafts.swapping:
            draft.replace(target)


def _remote_file(path: str | Path) -> Iterator[Path]:
    bucket = Bucket(path, DEFAULT_ACCESS)
    folder = tempfile.TemporaryDirectory(prefix="polars-calib-")
    with drafts.removing(folder.cleanup):
        draft = Path(folder.name, "draft")
        yield draft
        bucket.upload(draft, str(path))


@contextmanager
def publishing_folder(path: str | Path, require_replaceable: Callable[[Path], None], access: Access) -> Iterator[str]:
    """A folder to fill, which becomes `path` if the block ends well. `require_replaceable` judges an existing one."""
    if is_remote(path):
        yield from _remote_folder(str(path).rstrip("/"), Bucket(path, access))
        return
    target = _resolved(path)
    if target.exists() and not target.is_dir():
        raise InputError(f"Cannot write the folder {target}: a file has that name.")
    require_replaceable(target)
    draft = _beside(target)
    with drafts.removing(partial(_discard, draft)):
        draft.mkdir()
        if target.exists():
            shutil.copymode(target, draft)
        yield str(draft)
        require_replaceable(target)  # again, since a file may have been put there while the job ran
        with drafts.swapping:
            _swap(draft, target)


def _discard(draft: Path) -> None:
    """Renamed first, so that a writer that is still at work cannot add a file while it is being emptied."""
    with suppress(FileNotFoundError):
        discarded = draft.rename(_beside(draft))
        shutil.rmtree(discarded, ignore_errors=True)


def _swap(draft: Path, target: Path) -> None:
    old = _beside(target)
    try:
        if target.exists():
            target.rename(old)
        draft.rename(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        shutil.rmtree(old, ignore_errors=True)


def _remote_folder(folder: str, bucket: Bucket) -> Iterator[str]:
    """Object stores cannot rename a folder, so this one must be new, and is emptied again on failure."""
    if bucket.is_file(folder):
        raise InputError(f"Cannot write the folder {folder}: a file has that name.")
    if any(bucket.files_under(folder)):
        raise InputError(
            f"Cannot write {folder}: it is not empty, and an object store cannot swap folders. Choose a new one."
        )
    whole = threading.Event()

    def remove_unless_whole() -> None:
        if not whole.is_set():
            with suppress(OSError):  # the job's own error says more
                urls = bucket.files_under(folder)
                bucket.delete([url for url in urls if PART_NAME.fullmatch(url.rpartition("/")[2])])

    with drafts.removing(remove_unless_whole):
        yield folder
        whole.set()
