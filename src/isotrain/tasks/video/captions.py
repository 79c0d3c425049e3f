"""Captions through a frozen T5 or CLIP text model."""

import copy
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig
from transformers.utils import cached_file

from isotrain.config.sections import TaskConfig, bytes_of
from isotrain.data.store import model_digest
from isotrain.errors import UserError
from isotrain.hub.frozen import FrozenEncoder, group_into_batches
from isotrain.hub.kernels import drop_hub_kernels
from isotrain.hub.loading import load_pretrained
from isotrain.hub.location import Location
from isotrain.memory.usage import free_host_bytes
from isotrain.terminal import log

_CLASSES = {"t5": "T5EncoderModel", "mt5": "MT5EncoderModel", "umt5": "UMT5EncoderModel"}
_CLASSES |= {"clip": "CLIPTextModel", "clip_text_model": "CLIPTextModel"}


class CaptionEncoder(FrozenEncoder):
    """Making one reads its config and tokenizer, but no weights."""

    def __init__(
        self,
        location: Location,
        max_length: int,
        config: TaskConfig,
        subfolders: tuple[str, str] = ("", ""),
        clean: Callable[[str], str] = str,
    ) -> None:
        """`subfolders` are those of the model and of its tokenizer, in a pipeline."""
        super().__init__(config)
        self._location, self._subfolder, self._clean = location, subfolders[0], clean
        self._cap, name = bytes_of(config.memory.cap), location.name
        options = {"revision": location.commit, "trust_remote_code": False}
        try:
            file = cached_file(location.name, "config.json", subfolder=self._subfolder, revision=location.commit)
            self.config_file = Path(file)
            architecture = AutoConfig.from_pretrained(location.name, subfolder=self._subfolder, **options)
            # A pipeline's tokenizer has no config.json beside it. Offline, looking for one would be an error.
            beside = PreTrainedConfig() if subfolders[1] else architecture
            self._tokenizer = AutoTokenizer.from_pretrained(
                location.name, subfolder=subfolders[1], config=beside, **options
            )
        except Exception as error:  # the hub's errors, JSON's, and each class's own
            raise UserError(f"model.text_encoder: can't load {name}: {location.explain(error)}") from None
        if architecture.model_type not in _CLASSES:
            raise UserError(f"model.text_encoder: {name} is {architecture.model_type}; expected a T5 or CLIP model")
        if not set(self._tokenizer.get_vocab().values()) - set(self._tokenizer.all_special_ids):
            raise UserError(f"model.text_encoder: {name} has no tokenizer files")
        self._class = _CLASSES[architecture.model_type]
        drop_hub_kernels(architecture, "model.text_encoder")
        text = getattr(architecture, "text_config", architecture)
        self._architecture = text
        self.width: int = text.hidden_size
        self.max_length: int = min(max_length, getattr(text, "max_position_embeddings", max_length))
        self._moved_to_host = False

    def identity(self) -> str:
        return model_digest(self.config_file)

    def working_bytes(self) -> int:
        """Its weights, as stored and in fp32."""
        with torch.device("meta"):
            return 6 * getattr(transformers, self._class)(copy.deepcopy(self._architecture)).num_parameters()

    def fits_device(self) -> bool:
        """False if a GPU has no room for it, so that it runs on the host."""
        if self.is_loaded or self.device.type != "cuda":
            return not self._moved_to_host
        return self.working_bytes() < min(self._cap or math.inf, torch.cuda.mem_get_info(self.device)[0])

    def fits_every_rank(self, ranks: int) -> bool:
        """Each rank loads it through the host's memory, which may have no room for a large T5 for each of its GPUs."""
        return self.fits_device() and self.working_bytes() < free_host_bytes(ranks)

    def tokenize(self, captions: Sequence[str]) -> list[tuple[list[int], bool]]:
        """Each caption's ids, and whether it was shortened."""
        given, captions = captions, list(map(self._clean, captions))
        if lost := [pair for pair in zip(given, captions, strict=True) if 2 * len(pair[1]) < len(pair[0].strip())]:
            log.warning(
                f"model.captions.clean removes most of {len(lost):,} captions; "
                f"{lost[0][0][:60]!r} becomes {lost[0][1][:60]!r}."
            )
        whole = self._tokenizer(captions, verbose=False)["input_ids"]
        return [
            (ids, False)
            if len(ids) <= self.max_length
            else (self._tokenizer(caption, truncation=True, max_length=self.max_length)["input_ids"], True)
            for caption, ids in zip(captions, whole, strict=True)
        ]

    def load_network(self) -> nn.Module:
        options = {"subfolder": self._subfolder, "config": copy.deepcopy(self._architecture), "dtype": torch.float32}
        network, _ = load_pretrained(
            getattr(transformers, self._class), self._location, "model.text_encoder", **options
        )
        return network

    def choose_device(self) -> torch.device:
        self._moved_to_host = not self.fits_device()
        return torch.device("cpu") if self._moved_to_host else self.device

    def encode(self, ids: list[int]) -> Tensor:
        """[tokens, width]. Alone and in fp32, so that the result depends on nothing else."""
        return self._encode_batch([ids])[0]

    def encode_all(self, captions: Sequence[list[int]]) -> list[Tensor]:
        self.load()
        if not self.batch_bytes or self._moved_to_host:
            return list(map(self.encode, captions))
        budget = min(
            self.batch_bytes, self.working_bytes() // 3
        )  # the room that loading needed for the weights as stored
        costs = [self._activation_bytes(len(ids)) for ids in captions]
        encoded: dict[int, Tensor] = {}
        for batch in group_into_batches([None] * len(captions), costs, budget):
            encoded.update(zip(batch, self._encode_batch([captions[n] for n in batch]), strict=True))
        return [encoded[n] for n in range(len(captions))]

    def _activation_bytes(self, tokens: int) -> int:
        """A few tensors each of the width, of the MLP's width and of the attention scores."""
        sizes = self._architecture
        inner = getattr(sizes, "d_ff", None) or sizes.intermediate_size
        return 4 * tokens * (8 * self.width + 4 * inner + 4 * sizes.num_attention_heads * tokens)

    def _encode_batch(self, captions: Sequence[list[int]]) -> list[Tensor]:
        lengths = torch.tensor([len(ids) for ids in captions])
        inputs = {"input_ids": pad_sequence([torch.tensor(ids) for ids in captions], batch_first=True)}
        if len(captions) > 1:
            inputs["attention_mask"] = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
        with self.running() as network:
            output = network(**{name: x.to(self.device) for name, x in inputs.items()})
            states = output.last_hidden_state.cpu()
        return [own[: len(ids)] for own, ids in zip(states, captions, strict=True)]
