"""Small real disks, in a mount namespace of the calling process's own."""

import ctypes
import os
import subprocess
from functools import cache
from pathlib import Path

import pytest

from tests.ranks import on_ranks

_NEW_MOUNT_NAMESPACE = 0x20000


def mount_disk(path, size):
    """Only this process, and those that it starts from now on, see the disk. It goes when they have ended."""
    if ctypes.CDLL(None, use_errno=True).unshare(_NEW_MOUNT_NAMESPACE):
        raise PermissionError(ctypes.get_errno(), "can't make a mount namespace")
    path.mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", path], check=True)
    return path


@cache
def may_mount():
    command = ["unshare", "--mount", "mount", "-t", "tmpfs", "tmpfs", "/tmp"]
    return Path("/proc/self/ns/mnt").exists() and subprocess.run(command, capture_output=True).returncode == 0


def require_disks():
    if not may_mount():
        pytest.skip("this user can't mount a file system")


def with_own_disks(function, *arguments):
    """Runs `function` in a process of its own, in which it may call `mount_disk`."""
    require_disks()
    return on_ranks(1, function, *arguments)[0]


def fill(disk):
    """Takes all the room that is left, and returns the file that holds it."""
    filler = disk / "filler"
    with filler.open("ab", buffering=0) as file:
        for size in (2**20, 2**12):
            try:
                while True:
                    os.write(file.fileno(), bytes(size))
            except OSError:
                pass
    return filler
