"""What the package does in an object store, besides Polars' own reads and writes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

lazy from obstore.exceptions import BaseError, PermissionDeniedError
lazy from obstore.store import S3Store, from_url

from polars_calib.storage.access import Access, cloud_of

SMALLEST_CHUNK_BYTES = 8 << 20
MOST_CHUNKS = 5000  # S3 takes 10,000 for one object


class Bucket:
    """The bucket or container of a URL. Its methods take and give whole URLs."""

    def __init__(self, url: str | Path, access: Access) -> None:
        self.access = access.settled(url)
        scheme, _, rest = str(url).partition("://")
        name = rest.partition("/")[0]
        self.url = f"{scheme}://{name}"
        self._store: Any
        with _reaching(str(url)):
            arguments = self.access.for_obstore(self.url)
            if cloud_of(self.url) == "aws":
                self._store = S3Store(name, **arguments)  # `from_url` rejects the option aws_endpoint_url_s3
            else:
                self._store = from_url(self.url, **arguments)

    def is_file(self, url: str) -> bool:
        if url.endswith("/") or not self._key(url):
            return False
        try:
            self._size(url)
        except FileNotFoundError:
            return False
        return True

    def files_under(self, folder: str) -> Iterator[str]:
        prefix = self._key(folder)
        with _reaching(folder):
            for batch in self._store.list(prefix or None):
                for item in batch:
                    if not _stands_for_a_folder(item, prefix):
                        yield f"{self.url}/{item['path']}"

    def read(self, url: str, *, most: int | None) -> bytes:
        length = self._size(url)
        if most is not None:
            length = min(length, most)
        if length == 0:  # a range cannot be empty
            return b""
        with _reaching(url):
            return bytes(self._store.get_range(self._key(url), start=0, length=length))

    def upload(self, file: Path, url: str) -> None:
        """The object appears, or replaces its namesake, only once all of it has arrived."""
        chunk_bytes = max(SMALLEST_CHUNK_BYTES, file.stat().st_size // MOST_CHUNKS)
        with _reaching(url):
            self._store.put(self._key(url), file, chunk_size=chunk_bytes)

    def delete(self, urls: Sequence[str]) -> None:
        with _reaching(self.url):
            self._store.delete([self._key(url) for url in urls])

    def stamp(self, url: str) -> tuple[Any, ...]:
        """What changes when the object is replaced."""
        head = self._head(url)
        return head["size"], head["e_tag"], head["last_modified"]

    def _size(self, url: str) -> int:
        return self._head(url)["size"]

    def _head(self, url: str) -> Any:
        with _reaching(url):
            return self._store.head(self._key(url))

    def _key(self, url: str) -> str:
        return url.removeprefix(self.url).strip("/")


def _stands_for_a_folder(item: Any, prefix: str) -> bool:
    """Consoles make an empty object `name/` for a folder, and the listing drops its slash."""
    if item["size"] > 0:
        return False
    return item["path"] == prefix or not item["path"].endswith(".parquet")


@contextmanager
def _reaching(url: str) -> Iterator[None]:
    """Failures become the `OSError` that a local file would give."""
    try:
        yield
    except FileNotFoundError as error:
        raise FileNotFoundError(f"There is no file or bucket at {url}.") from error
    except BaseError as error:
        cause = str(error).split("\n\n")[0]
        # A refused listing has no type of its own.
        if isinstance(error, PermissionDeniedError) or "403 Forbidden" in cause:
            raise PermissionError(f"Access to {url} is denied: {cause}") from error
        raise OSError(f"Cannot use {url}: {cause}") from error
