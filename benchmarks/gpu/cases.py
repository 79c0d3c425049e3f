"""The work that is timed on a GPU: random models of real sizes, and random samples of uneven lengths."""

import random
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

#: `warm-up` has few layers and words, and only fills the compiler's cache. `tiny` suits a simulated device.
Size = Literal["full", "warm-up", "tiny"]
WORDS = 4096
LORA = {"rank": 16, "alpha": 32}
LEARNING_RATE = 1e-5


class Setting(NamedTuple):
    """One way to run a peer."""

    micro_batch: int
    compiled: bool = False


@dataclass(frozen=True)
class Case:
    title: str
    model_type: str
    model: dict
    batch_size: int
    #: The shortest and the longest sample, in tokens. For video, of the captions.
    lengths: tuple[int, int]
    #: The length of the run that isotrain is told of, from which `auto` decides whether to compile.
    run_steps: int
    timed_steps: int
    peers: dict[str, list[Setting]]
    gibibytes: int
    lora: bool = False
    #: Frames, height and width of each clip. These pixels stand in for latents.
    clip: tuple[int, int, int] | None = None

    def sample_lengths(self) -> list[int]:
        """Every step has these, so one step warms up a peer's plans and graphs for all."""
        rng = random.Random(0)
        return sorted(rng.randint(*self.lengths) for _ in range(self.batch_size))

    def samples(self) -> list[list[int]]:
        """Each step's are sorted by length, which saves a peer the most padding. Token 0 ends each."""
        rng, steps = random.Random(1), self.timed_steps + 4
        lengths = steps * self.sample_lengths()
        return [[*rng.choices(range(1, WORDS), k=length - 1), 0] for length in lengths]


def _llama(width: int, mlp: int, layers: int, tied: bool) -> dict:
    return {
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": tied,
    }


_CASES = {
    "llama-1b": Case(
        title="Llama 1B, full fine-tune",
        model_type="llama",
        model=_llama(2048, 8192, 16, tied=True),
        batch_size=64,
        lengths=(100, 1500),
        run_steps=1000,
        timed_steps=3,
        peers={
            "Trainer": [Setting(8), Setting(4, True), Setting(8, True), Setting(16, True)],
            "Trainer with Liger": [Setting(8), Setting(16)],
        },
        gibibytes=23,
    ),
    "llama-8b": Case(
        title="Llama 8B, LoRA",
        model_type="llama",
        model=_llama(4096, 14336, 32, tied=False),
        batch_size=32,
        lengths=(100, 1500),
        run_steps=1000,
        timed_steps=3,
        peers={"Trainer": [Setting(2), Setting(2, True), Setting(4, True)], "Trainer with Liger": [Setting(4)]},
        gibibytes=38,
        lora=True,
    ),
    "gpt2": Case(
        title="GPT-2, dropout 0.1",
        model_type="gpt2",
        model={"num_hidden_layers": 12, "vocab_size": 50257},
        batch_size=32,
        lengths=(150, 550),
        run_steps=5000,
        timed_steps=12,
        peers={"Trainer": [Setting(16), Setting(32), Setting(8, True), Setting(16, True), Setting(32, True)]},
        gibibytes=12,
    ),
    "stdit3": Case(
        title="STDiT3-XL/2",
        model_type="STDiT3-XL/2",
        model={"depth": 28},
        batch_size=4,
        lengths=(20, 120),
        run_steps=1000,
        timed_steps=3,
        peers={"plain loop": [Setting(1), Setting(2)]},
        gibibytes=38,
        clip=(15, 30, 54),  # the latent of 51 frames at 240p
    ),
}
NAMES = list(_CASES)


def get_case(name: str, size: Size) -> Case:
    case = _CASES[name]
    if size == "full":
        return case
    model = case.model | ({"depth": 1} if case.clip else {"num_hidden_layers": 3, "vocab_size": WORDS})
    if size == "warm-up":
        compiled = {peer: [each for each in settings if each.compiled] for peer, settings in case.peers.items()}
        return replace(case, model=model, run_steps=10**7, timed_steps=1, peers=compiled)
    model |= {"hidden_size": 64} | ({"num_heads": 2} if case.clip else {"num_attention_heads": 8})
    model |= {"intermediate_size": 96, "num_key_value_heads": 2} if case.model_type == "llama" else {}
    peers = {peer: [Setting(2, settings[-1].compiled)] for peer, settings in case.peers.items()}
    clip = case.clip and (3, 6, 10)
    return replace(case, model=model, batch_size=4, lengths=(5, 40), timed_steps=1, peers=peers, clip=clip, gibibytes=0)
