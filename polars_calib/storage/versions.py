"""Tells whether a file has been replaced."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from polars_calib.errors import InputError
from polars_calib.storage.access import Access, is_remote
from polars_calib.storage.object_stores import Bucket


@dataclass(frozen=True)
class Version:
    """A file as it was at one time. Tasks that each read some of its rows must all find this one."""

    file: str
    access: Access
    stamp: Any

    @classmethod
    def of(cls, file: str, access: Access) -> Version:
        if is_remote(file):
            return cls(file, access, Bucket(file, access).stamp(file))
        status = os.stat(file)
        return cls(os.path.abspath(file), access, (status.st_size, status.st_mtime_ns))

    @contextmanager
    def required(self) -> Iterator[None]:
        self._require_current()
        try:
            yield
        finally:  # a change is also the cause of whatever else failed meanwhile
            self._require_current()

    def _require_current(self) -> None:
        if Version.of(self.file, self.access).stamp != self.stamp:
            raise InputError(
                f"{self.file} has changed since it was split into partitions, so rows could be lost or counted twice. "
                "Scan it again once it is complete. All workers must read the same file, not copies of it."
            )
