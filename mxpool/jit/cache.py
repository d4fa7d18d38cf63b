"""The kernel cache on disk.

Each kernel is one file behind a checksum. Its name identifies the kernel, so there is no index for
racing processes to spoil, and a folder that cannot be written can still be read. A damaged file
counts as missing, so the next compile replaces it.
"""

from __future__ import annotations

import hashlib
import os
import uuid
from contextlib import suppress
from pathlib import Path

from numba.core import config


def folders() -> list[Path]:
    """All are read, and the first that can be is written."""
    if config.CACHE_DIR:
        return [Path(config.CACHE_DIR, "mxpool")]
    users = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [Path(__file__).with_name("__pycache__"), Path(users, "numba", "mxpool")]


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


def load(name: str) -> bytes | None:
    for folder in folders():
        with suppress(OSError), (folder / f"{name}.nbc").open("rb") as file:
            checksum, payload = file.read(hashlib.sha256().digest_size), file.read()
            if checksum == _checksum(name, payload):
                return payload
    return None


def save(name: str, payload: bytes) -> Path | None:
    """The file, unless no folder could be written."""
    for folder in folders():
        partial = folder / f"{uuid.uuid4().hex}.partial"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(_checksum(name, payload) + payload)
            return partial.replace(folder / f"{name}.nbc")
        except OSError:  # a full disk, for one
            with suppress(OSError):
                partial.unlink()
    return None
