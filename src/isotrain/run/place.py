"""Where a run's folder is now. It may be moved while the run trains, and another run may take its name."""

import os
from contextlib import suppress
from pathlib import Path

from isotrain.terminal import log


class Place:
    def __init__(self, path: Path) -> None:
        self._path, self._real_path = path, path
        self._descriptor: int | None = None

    def follow(self) -> None:
        """From now on, where Linux tells us of an open folder's path."""
        if Path("/proc/self/fd").is_dir() and self._path.is_dir():
            self._descriptor = os.open(self._path, os.O_RDONLY)
            self._real_path = self._found(self._descriptor)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    @property
    def path(self) -> Path:
        if self._descriptor is None or (found := self._found(self._descriptor)) == self._real_path:
            return self._path
        if found.is_dir():
            log.warning(f"The run folder has moved. The run goes on in {found}; to resume it, set output to that.")
            self._path = self._real_path = found
        elif (status := os.fstat(self._descriptor)).st_nlink == 0:
            # By its number, so that all ranks choose alike.
            rescue = self._real_path.with_name(f"{self._real_path.name}.rescued-{status.st_ino}")
            log.warning(f"The run folder was deleted, or moved to another disk. The run goes on in {rescue}")
            self._path = rescue
            self.close()
            with suppress(OSError):  # the next write says why
                rescue.mkdir(parents=True, exist_ok=True)
        return self._path

    @staticmethod
    def _found(descriptor: int) -> Path:
        return Path(f"/proc/self/fd/{descriptor}").readlink()
