"""GPUs, by their makers' figures, for planning a run on hardware that isn't here."""

from typing import NamedTuple

from isotrain.config.sections import Precision
from isotrain.errors import UserError, suggest


class Card(NamedTuple):
    name: str
    #: What CUDA can use of its memory.
    gibibytes: float
    #: Its peak in 16 bits, without sparsity.
    teraflops: float
    #: For each card and direction, in GB/s: to the others of its host, and to other hosts in a usual cluster.
    within_host: float
    between_hosts: float
    precision: Precision = "bf16"

    @property
    def memory_bytes(self) -> int:
        return int(self.gibibytes * 2**30)


_CARDS = [
    Card("t4", 14.5, 65, 10, 1.5, "fp16"),
    Card("v100", 31.7, 125, 150, 6, "fp16"),
    Card("l4", 22, 121, 20, 1.5),
    Card("a10g", 22, 70, 20, 1.5),
    Card("rtx3090", 23.5, 71, 12, 1.5),
    Card("rtx4090", 23.5, 165, 12, 1.5),
    Card("rtx5090", 31.3, 210, 25, 1.5),
    Card("l40s", 44.4, 362, 20, 6),
    Card("a100-40gb", 39.4, 312, 300, 25),
    Card("a100", 79.1, 312, 300, 25),
    Card("h100", 79.1, 989, 450, 50),
    Card("h200", 139.7, 989, 450, 50),
    Card("b200", 178, 2250, 900, 50),
]
CARDS = {card.name: card for card in _CARDS}


def card_named(name: str) -> Card:
    """In any case, and with or without spaces, as in `RTX 4090`."""
    key = name.lower().replace(" ", "").removeprefix("nvidia").removeprefix("-").removesuffix("-80gb")
    if key not in CARDS:
        raise UserError(
            f"--gpu: unknown card {name!r}{suggest(key, CARDS)}. Name the nearest of {', '.join(CARDS)}, "
            "and give its memory as memory.cap"
        )
    return CARDS[key]
