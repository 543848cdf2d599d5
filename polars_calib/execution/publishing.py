"""Outputs that appear whole or not at all."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from polars_calib.errors import InputError

_OUR_PART = re.compile(r"([^/=]+=[^/]*/)*part-\d{5,}(-\d{5,})?\.parquet")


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
        import tempfile

        from pyarrow import fs

        store, key = object_store(path)
        with tempfile.TemporaryDirectory(prefix="polars-calib-") as folder:
            yield (draft := Path(folder, "draft"))
            with _removing(store, upload := f"{key}.{uuid.uuid4().hex[:12]}.draft"):
                fs.copy_files(str(draft), upload, destination_filesystem=store)
                store.move(upload, key)
        return
    target = _resolved(path)
    if target.exists() and not target.is_file():
        raise InputError(f"Cannot write {path}: it exists and is not a file.")
    draft = _beside(target)
    try:
        draft.touch()
        if target.exists():
            shutil.copymode(target, draft)  # before any row is in it
        yield draft
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _removing(store: Any, key: str) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with suppress(OSError):
            store.delete_file(key)
        raise


@contextmanager
def publishing_folder(path: str | Path, inputs: Sequence[str]) -> Iterator[str]:
    """A folder to fill with `part-N.parquet` files, which replaces `path` if the block ends well.

    An existing folder is replaced only if it is an earlier output, or holds nothing but the `inputs`.
    """
    if is_remote(path):
        with _remote_folder(path) as prefix:
            yield prefix
        return
    target = _resolved(path)
    _require_replaceable(target, inputs)
    draft, old = _beside(target), _beside(target)
    try:
        draft.mkdir()
        if target.exists():
            shutil.copymode(target, draft)
        yield str(draft)
        if target.exists():
            target.rename(old)
        draft.rename(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        for leftover in (draft, old):
            shutil.rmtree(leftover, ignore_errors=True)


def _require_replaceable(target: Path, inputs: Sequence[str]) -> None:
    if target.exists() and not target.is_dir():
        raise InputError(f"Cannot write the folder {target}: a file has that name.")
    places = (Path(name).parent.resolve() / Path(name).name for name in inputs)
    read = {place for place in places if place.is_relative_to(target)}
    for file in (file for file in target.rglob("*") if not file.is_dir() or file.is_symlink()):
        name, marker = file.relative_to(target).as_posix(), file.suffix == ".crc" or file.name == "_SUCCESS"
        if not ((file in read or marker) if read else _OUR_PART.fullmatch(name)):
            raise InputError(f"Cannot replace the folder {target}: {name} in it would be lost. Choose a new folder.")


@contextmanager
def _remote_folder(path: str | Path) -> Iterator[str]:
    """Object stores cannot rename a folder, so this one must be new, and is emptied again on failure."""
    from pyarrow import fs

    store, key = object_store(path)
    if store.get_file_info(fs.FileSelector(key, allow_not_found=True)):
        raise InputError(
            f"Cannot write {path}: it is not empty, and an object store cannot swap folders. Choose a new one."
        )
    try:
        yield f"s3://{key}"
    except BaseException:
        with suppress(OSError):
            store.delete_dir(key) if "/" in key else store.delete_dir_contents(key)
        raise
