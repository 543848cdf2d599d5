"""Outputs that appear whole or not at all."""

import os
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


def is_remote(path: str | Path) -> bool:
    return "://" in str(path)


def object_store(path: str | Path) -> tuple[Any, str]:
    """An object store, configured by the usual AWS variables, and the path within it."""
    from pyarrow import fs

    if not str(path).startswith("s3://"):
        raise InputError(f"Cannot use {path}: only local paths and s3:// are supported here.")
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    store = fs.S3FileSystem(region=region, endpoint_override=os.environ.get("AWS_ENDPOINT_URL"))
    return store, str(path).removeprefix("s3://").rstrip("/")


def read_bytes(path: str | Path, most: int | None = None) -> bytes:
    if is_remote(path):
        store, key = object_store(path)
        stream = store.open_input_stream(key, compression=None)
    else:
        stream = Path(path).expanduser().open("rb")
    with stream:
        return stream.read(most)


def _resolved(path: str | Path) -> Path:
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise InputError(f"Cannot write {path}: the folder {target.parent} does not exist.")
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
    from pyarrow import fs

    store, key = object_store(path)
    upload = f"{key}.{uuid.uuid4().hex[:12]}.draft"

    def remove_upload() -> None:
        with suppress(OSError):
            store.delete_file(upload)

    folder = tempfile.TemporaryDirectory(prefix="polars-calib-")
    with drafts.removing(folder.cleanup), drafts.removing(remove_upload):
        draft = Path(folder.name, "draft")
        yield draft
        fs.copy_files(str(draft), upload, destination_filesystem=store)
        store.move(upload, key)


@contextmanager
def publishing_folder(path: str | Path, require_replaceable: Callable[[Path], None]) -> Iterator[str]:
    """A folder to fill, which becomes `path` if the block ends well. `require_replaceable` judges an existing one."""
    if is_remote(path):
        yield from _remote_folder(path)
        return
    target = _resolved(path)
    if target.exists() and not target.is_dir():
        raise InputError(f"Cannot write the folder {target}: a file has that name.")
    require_replaceable(target)
    draft = _beside(target)
    with drafts.removing(partial(shutil.rmtree, draft, ignore_errors=True)):
        draft.mkdir()
        if target.exists():
            shutil.copymode(target, draft)
        yield str(draft)
        with drafts.swapping:
            _swap(draft, target)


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


def _remote_folder(path: str | Path) -> Iterator[str]:
    """Object stores cannot rename a folder, so this one must be new, and is emptied again on failure."""
    from pyarrow import fs

    store, key = object_store(path)
    if store.get_file_info(fs.FileSelector(key, allow_not_found=True)):
        raise InputError(
            f"Cannot write {path}: it is not empty, and an object store cannot swap folders. Choose a new one."
        )
    whole = threading.Event()

    def remove_unless_whole() -> None:
        if not whole.is_set():
            with suppress(OSError):
                store.delete_dir_contents(key)

    with drafts.removing(remove_unless_whole):
        yield f"s3://{key}"
        whole.set()
