"""The cards that the device can pose as. The choice is in the environment, so that new ranks inherit it."""

import os
from types import SimpleNamespace
from unittest import mock

_VARIABLE = "SIMCUDA_CARD"


def _card(name, capability, gibibytes):
    return SimpleNamespace(
        name=f"simulated {name}",
        major=capability[0],
        minor=capability[1],
        total_memory=gibibytes * 2**30,
        multi_processor_count=132,
        memory_clock_rate=2619000,
        memory_bus_width=5120,
    )


_CARDS = {"H100": _card("H100", (9, 0), 80), "T4": _card("T4", (7, 5), 15)}


def current_card():
    return _CARDS[os.environ.get(_VARIABLE, "H100")]


def use_card(name):
    """A context manager."""
    return mock.patch.dict(os.environ, {_VARIABLE: name})
