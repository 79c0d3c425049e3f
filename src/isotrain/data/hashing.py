"""Hashes of users' files, and the check that a file is still the one that was hashed."""

import hashlib
import time
from pathlib import Path
from typing import NamedTuple

from isotrain.errors import UserError


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamp(path: Path) -> str:
    """Any write to the file changes it."""
    status = path.stat()
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def lasting_stamp(path: Path) -> str:
    """For a key in the cache. A file system's clock moves in ticks, and a second write within one would go unseen."""
    changed = path.stat().st_ctime_ns
    tick = 0.02 if changed % 10**9 else 2.0
    if 0 <= (age := time.time() - changed / 1e9) < tick:
        time.sleep(tick - age)
    return stamp(path)


def changed_in_use(path: Path) -> UserError:
    return UserError(f"{path} has changed while it was in use. Once it is final, run the command again.")


class HashedFile(NamedTuple):
    path: Path
    #: From before it was hashed.
    stamp: str
    digest: str

    def check_unchanged(self) -> None:
        """Or what has been read would go into the cache under the hash of other content."""
        try:
            is_unchanged = stamp(self.path) == self.stamp or file_digest(self.path) == self.digest
        except OSError:
            is_unchanged = False
        if not is_unchanged:
            raise changed_in_use(self.path)
