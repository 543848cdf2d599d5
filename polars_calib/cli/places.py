"""Where paths lead, whatever their spelling: through links, in another letter case, or in an object store."""

import os
from collections.abc import Hashable, Sequence
from fnmatch import fnmatch
from itertools import pairwise
from pathlib import Path, PurePosixPath
from urllib.parse import urlparse
lazy from urllib.request import url2pathname

from polars_calib.storage.access import is_remote
from polars_calib.storage.listing import WILDCARD, is_hidden

_SAME_STORE = {"s3a": "s3", "gcs": "gs", "abfs": "az", "abfss": "az", "azure": "az", "adl": "az"}

type Location = Path | tuple[str, ...]  # an absolute local path, or a store and the parts of a key in it


class Places:
    """Compares paths, which need not exist. It remembers the folders that it has looked up."""

    def __init__(self) -> None:
        self._lineages: dict[Path, frozenset[Hashable]] = {}

    def same(self, one: str, other: str) -> bool:
        return _identity(_locate(one)) == _identity(_locate(other))

    def held(self, outer: str, paths: Sequence[str]) -> list[str]:
        """Those of the paths that are `outer`, lie in it, or are reached through a link in it."""
        identity = _identity(_locate(outer))
        return [path for path in paths if identity in self._lineage(_locate(path))]

    def others(self, paths: Sequence[str], known: Sequence[str]) -> list[str]:
        """Those of the paths that are none of the known ones."""
        identities = {_identity(_locate(path)) for path in known}
        return [path for path in paths if _identity(_locate(path)) not in identities]

    def would_list(self, source: str, path: str, *, inside: Sequence[str] = ()) -> bool:
        """Whether reading a file, folder or glob would take in this path, or the one that `inside` leads on to."""
        root, pattern = _split_glob(_locate(source))
        root_identity = _identity(root)
        for location in _spellings(_locate(path)):
            for ancestor, below in _splits(location):
                if is_hidden(below):
                    continue
                if _identity(ancestor) == root_identity and _matches([*below, *inside], pattern):
                    return True
        return False

    def _lineage(self, location: Location) -> frozenset[Hashable]:
        """The identities of a location, and of every folder that it depends on."""
        if not isinstance(location, Path):
            return frozenset(ancestor for ancestor, _ in _splits(location))
        if location not in self._lineages:
            lineage = {_identity(location)}
            if location.name == "..":
                lineage |= self._lineage(_real(location))
            elif location.parent != location:
                lineage |= self._lineage(location.parent)
            if location.is_symlink():
                lineage |= self._lineage(_real(location).parent)
            self._lineages[location] = frozenset(lineage)
        return self._lineages[location]


def _locate(path: str) -> Location:
    if path.startswith("file://"):
        return Path(url2pathname(urlparse(path).path))
    if not is_remote(path):
        return Path(path).expanduser().absolute()
    scheme, _, key = path.partition("://")
    store = _SAME_STORE.get(scheme.lower(), scheme.lower())
    return (store, *PurePosixPath(key).parts)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # unlike `resolve`, it does not raise for a loop of links


def _identity(location: Location) -> Hashable:
    if not isinstance(location, Path):
        return location
    if location.exists():
        status = location.stat()
        return (status.st_dev, status.st_ino)
    real = _real(location)
    if real.parent == real:
        return real
    # Whether this disk tells letter cases apart cannot be seen before the file exists.
    return (_identity(real.parent), real.name.casefold())


def _spellings(location: Location) -> list[Location]:
    if isinstance(location, Path):
        return [Path(os.path.normpath(location)), _real(location)]
    return [location]


def _splits(location: Location) -> list[tuple[Location, tuple[str, ...]]]:
    """Each folder above a location from the top down, and then itself, with the parts that remain."""
    if isinstance(location, Path):
        parts = location.parts
        return [(Path(*parts[:depth]), parts[depth:]) for depth in range(1, len(parts) + 1)]
    return [(location[:depth], location[depth:]) for depth in range(1, len(location) + 1)]


def _split_glob(location: Location) -> tuple[Location, tuple[str, ...]]:
    """The folder above the first wildcard, and the pattern below it. A name that exists is no wildcard."""
    splits = _splits(location)
    for (folder, pattern), (child, _) in pairwise(splits):
        exists = isinstance(child, Path) and child.exists()
        if WILDCARD.search(pattern[0]) and not exists:
            return folder, pattern
    return location, ()


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """Whether the pattern matches the path or a folder above it, since a folder is read whole."""
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(_matches(parts[skipped:], pattern[1:]) for skipped in range(len(parts) + 1))
    return bool(parts) and fnmatch(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
