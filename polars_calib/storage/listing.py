"""Finds the files that a path, folder or glob means."""

import glob
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePath

from polars_calib.storage.access import Access, is_remote
from polars_calib.storage.object_stores import Bucket
from polars_calib.storage.table_formats import Table, local_table_around, remote_table_around

DESKTOP_FILES = {".DS_Store", "Thumbs.db", "desktop.ini"}  # left behind by looking at a folder
WILDCARD = re.compile(r"[*?\[]")
_GLOB_TOKEN = re.compile(r"(\*\*/?|\[!|[-*?\[\]])")
_GLOB_AS_REGEX = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]", "[!": "[^", "[": "[", "]": "]", "-": "-"}


@dataclass(frozen=True)
class Listing:
    files: list[str]
    is_one_file: bool  # the source names a file, and not a folder or glob that happens to hold one
    table: Table | None  # one that some of the files belong to
    is_whole_table: bool  # the source is that table's own folder


def find_files(source: str | Path, access: Access) -> Listing:
    if is_remote(source):
        return _list_remote(str(source), Bucket(source, access))
    return _list_local(Path(source).expanduser())


def _list_local(source: Path) -> Listing:
    if source.is_file():
        files = [source]
    elif source.is_dir():
        files = visible_files(source.rglob("*"), below=source)
    else:
        matches = [Path(match) for match in glob.glob(str(source), recursive=True)]
        contents = [path for match in matches for path in match.rglob("*")]
        files = visible_files([*matches, *contents], below=fixed_start(source))
    files = [file for file in files if file.is_file()]
    table = local_table_around(source, files)
    return Listing(
        files=sorted({str(file) for file in files}),
        is_one_file=source.is_file(),
        table=table,
        is_whole_table=table is not None and table.folder == str(source.resolve()),
    )


def fixed_start(pattern: PurePath) -> PurePath:
    """The folders of a glob before its first wildcard."""
    fixed = itertools.takewhile(lambda name: not WILDCARD.search(name), pattern.parts)
    return type(pattern)(*fixed)


def visible_files[AnyPath: PurePath](paths: Iterable[AnyPath], *, below: PurePath) -> list[AnyPath]:
    """The folders that the user spelt out, such as `..`, hide nothing."""
    depth = len(below.parts)
    return [path for path in paths if not is_hidden(path.parts[depth:])]


def is_hidden(names: Iterable[str]) -> bool:
    for name in names:
        is_hive_key = "=" in name
        if name in DESKTOP_FILES or (name.startswith((".", "_")) and not is_hive_key):
            return True
    return False


def _list_remote(source: str, bucket: Bucket) -> Listing:
    is_one_file = not WILDCARD.search(source) and bucket.is_file(source)
    pattern = source.rstrip("/")
    root = "/".join(itertools.takewhile(lambda name: not WILDCARD.search(name), pattern.split("/")))
    everything = [source] if is_one_file else list(bucket.files_under(root))
    matcher = _glob_matcher(pattern)
    matches = [url for url in everything if matcher.fullmatch(url)]
    files = [url for url in matches if not is_hidden(url.removeprefix(root).split("/"))]
    table = remote_table_around(bucket, root, files, listed=everything)
    return Listing(
        files=sorted(files),
        is_one_file=is_one_file,
        table=table,
        is_whole_table=table is not None and table.folder == pattern,
    )


def _glob_matcher(pattern: str) -> re.Pattern[str]:
    """Matches what the glob does, and everything in the folders that it matches."""
    pieces = [_GLOB_AS_REGEX.get(token, re.escape(token)) for token in _GLOB_TOKEN.split(pattern)]
    return re.compile("".join(pieces) + "(/.*)?")
