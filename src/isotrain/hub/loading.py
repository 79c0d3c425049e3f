"""The one loader of pretrained weights. A weight that is missing or has another shape is an error."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from isotrain.errors import UserError
from isotrain.hub.kernels import NO_HUB_KERNELS
from isotrain.hub.location import Location
from isotrain.terminal import log


@contextmanager
def explaining_load_errors(location: Location, key: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError, KeyError, SafetensorError) as error:
        raise UserError(f"{key}: can't load the weights of {location.name}: {location.explain(error)}") from None


def load_pretrained(
    model_class: Any, location: Location, key: str, may_lack: Collection[str] = (), advice: str = "", **options: Any
) -> tuple[Any, Mapping[str, Any]]:
    """`from_pretrained` of a class of transformers or diffusers: the model, and the library's report on its weights.

    `key` is the setting that named the model. `may_lack` names weights that the caller initialises itself.
    """
    if not model_class.__module__.startswith("diffusers."):
        # Mismatched shapes are reported below, with their names.
        options = {"trust_remote_code": False, "ignore_mismatched_sizes": True, **NO_HUB_KERNELS, **options}
    with explaining_load_errors(location, key):
        name = None if "state_dict" in options else location.name
        network, report = model_class.from_pretrained(
            name, revision=location.commit, output_loading_info=True, **options
        )
    missing = set(report["missing_keys"]).difference(may_lack)
    mismatched = [entry[0] if isinstance(entry, tuple) else entry for entry in report["mismatched_keys"]]
    _refuse(f"{key}: {location.name}", missing, mismatched, advice)
    return network, report


def check_weights(
    wanted: Mapping[str, Tensor], stored: Mapping[str, Tensor], source: str, advice: str = "", exact: bool = False
) -> None:
    """For weights that are read from a file directly. `source` starts the message, as in "KEY: FILE".

    A stored weight that isn't wanted is a warning, or with `exact` an error.
    """
    mismatched = [name for name in wanted.keys() & stored.keys() if wanted[name].shape != stored[name].shape]
    shapes = [f"{name} ({list(stored[name].shape)}, not {list(wanted[name].shape)})" for name in mismatched]
    _refuse(source, wanted.keys() - stored.keys(), shapes, advice)
    unused = stored.keys() - wanted.keys()
    if unused and exact:
        raise UserError(f"{source} has {_some(unused)}, which the model lacks{advice}")
    warn_of_unused(source, unused)


def _refuse(source: str, missing: Collection[str], mismatched: Collection[str], advice: str) -> None:
    for problem, names in [("lacks", missing), ("has another shape for", mismatched)]:
        if names:
            raise UserError(f"{source} {problem} {_some(names)}{advice}")


def warn_of_unused(source: str, names: Collection[str]) -> None:
    if names:
        log.warning(f"{source}: the model doesn't use these weights: {_some(names)}")


def _some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
