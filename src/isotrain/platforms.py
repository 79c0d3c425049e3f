"""The operating systems that we run on."""

import platform

from isotrain.errors import UserError


def check_platform() -> None:
    """Call before the imports that need POSIX: signals, `resource`, libc and private mappings."""
    if platform.system() == "Windows":
        raise UserError(
            "isotrain doesn't run on Windows itself, but it does in WSL 2. "
            "Run `wsl --install`, and install isotrain in the Linux that this sets up."
        )
