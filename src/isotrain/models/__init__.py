"""Model classes of our own, as plain modules."""

from isotrain.models.dit import DiT, DiTConfig
from isotrain.models.stdit3 import STDiT3, STDiT3Config

__all__ = ["DiT", "DiTConfig", "STDiT3", "STDiT3Config"]
