"""Hashes of users' files, and the check that a file is still the one that was hashed."""

import hashlib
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


class HashedFile(NamedTuple):
    path: Path
    #: From before it was hashed.
    stamp: str
    digest: str

    @classmethod
    def of(cls, path: Path) -> "HashedFile":
        return cls(path, stamp(path), file_digest(path))

    def check_unchanged(self) -> None:
        """Or what has been read would go into the cache under the hash of other content."""
        try:
            is_unchanged = stamp(self.path) == self.stamp or file_digest(self.path) == self.digest
        except OSError:
            is_unchanged = False
        if not is_unchanged:
            raise UserError(f"{self.path} has changed while it was in use. Once it is final, run the command again.")
