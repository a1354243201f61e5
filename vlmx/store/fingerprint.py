"""Keeping the digests of files' contents from one run to the next."""

from pathlib import Path

from vlmx.core.content import content_digest, stamp_of
from vlmx.store.disk import Store


def fingerprint(path: Path, store: Store) -> str:
    """The same for a copy or a renamed file, and different after any edit. Raises `OSError` if unreadable."""
    stamp = stamp_of(path)
    known: str | None = store.get_json("fingerprints", stamp)
    digest = content_digest(path, stamp, known)
    if known is None:
        store.put_json("fingerprints", stamp, digest)
    return digest
