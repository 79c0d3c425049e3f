"""The operating systems that we run on."""

import ctypes
import platform
import signal
import sys

from isotrain.errors import UserError

_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def check_platform() -> None:
    """Call before the imports that need POSIX: signals, `resource`, libc and private mappings."""
    if platform.system() == "Windows":
        raise UserError(
            "isotrain doesn't run on Windows itself, but it does in WSL 2. "
            "Run `wsl --install`, and install isotrain in the Linux that this sets up."
        )
