"""torch.compile for the blocks, with a way back if it fails. The private names of the compiler that we use are here."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
import torch.fx.experimental._config
from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from isotrain.caching import cache_folder
from isotrain.errors import brief
from isotrain.randomness.dropout import KeyedDropout
from isotrain.terminal import log

# On a CPU, GELU's tanh is three times as fast by way of `exp`.
_OPTIONS: dict[str, Any] = {"cpp.use_decompose_tanh": True}
_MOST_GRAPHS = 32
_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def _keep_compiled_code() -> None:
    """torch's default is in the temporary folder, which a restart or a cluster's scheduler empties."""
    if os.environ.get(_CACHE_VARIABLE, default_cache_dir()) == default_cache_dir():
        with suppress(OSError):  # without a writable cache, the next run compiles again
            (folder := cache_folder() / "compiled").mkdir(parents=True, exist_ok=True)
            os.environ[_CACHE_VARIABLE] = str(folder.absolute())


class Compiler:
    def __init__(self, device: torch.device, blocks_communicate: bool) -> None:
        _keep_compiled_code()
        self._on_gpu, self._blocks_communicate = device.type == "cuda", blocks_communicate
        #: The warning that was given, if a block has failed to compile.
        self.failure: str | None = None
        # Between graphs, dynamo would compile the mode's dispatcher as a frame of its own, with guards that can't tell
        # `x.shape` from `x.dtype`. This stops that, and it is still traced as part of a block.
        torch._dynamo.eval_frame.skip_code(KeyedDropout.__torch_function__.__code__)

    def compile(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        # Blocks share their code, so one compilation serves them all, at every length.
        return torch.compile(forward, dynamic=True, options=_OPTIONS)

    def attempt(self, compiled: Callable[[], Any], eager: Callable[[], Any]) -> Any:
        """The result of `compiled`; or of `eager`, from the first time that a block fails to compile."""
        if self.failure is not None:
            return eager()
        try:
            with (
                # A dropout rate has to be a constant for its mask to be compiled.
                torch._dynamo.config.patch(specialize_float=self._on_gpu),
                # Running a block again would repeat its collectives on this rank alone, so dynamo falls back in place.
                torch._dynamo.config.patch(suppress_errors=self._blocks_communicate),
                # Past this limit a block runs uncompiled, and takes more memory than was planned.
                torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS),
                # The backward pass is compiled now, while there is still a way back.
                torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
                # Sizes that happen to be equal in the first batch would be compiled again once they differ.
                torch.fx.experimental._config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
            ):
                return compiled()
        except torch._dynamo.exc.TorchDynamoException as error:
            self.failure = (
                f"Training without compilation: a block failed to compile ({brief(error)}). "
                "That takes more memory than was planned; runtime.compile=false plans for it."
            )
            log.debug("A block failed to compile.", exc_info=True)
            log.warning(self.failure)
        return eager()
