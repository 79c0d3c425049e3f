"""Model classes of our own, as plain modules."""

from isotrain.models.dit import DiT, DiTConfig
from isotrain.models.opensora_autoencoder import OpenSoraAutoencoder
from isotrain.models.projectors import ConvProjector, LinearProjector, QFormerProjector
from isotrain.models.stdit3 import STDiT3, STDiT3Config

__all__ = [
    "ConvProjector",
    "DiT",
    "DiTConfig",
    "LinearProjector",
    "OpenSoraAutoencoder",
    "QFormerProjector",
    "STDiT3",
    "STDiT3Config",
]
