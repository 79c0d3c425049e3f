"""Captions through a frozen T5 or CLIP text model."""

import copy
import math
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer
from transformers.utils import cached_file

from isotrain.config import Config, bytes_of
from isotrain.data.store import model_digest
from isotrain.errors import UserError, brief
from isotrain.parallel.world import own_device

_CLASSES = {"t5": "T5EncoderModel", "mt5": "MT5EncoderModel", "umt5": "UMT5EncoderModel"}
_CLASSES |= {"clip": "CLIPTextModel", "clip_text_model": "CLIPTextModel"}


class CaptionEncoder:
    """Making one reads its config and tokenizer, but no weights."""

    def __init__(
        self,
        name: str,
        max_length: int,
        config: Config,
        subfolders: tuple[str, str] = ("", ""),
        clean: Callable[[str], str] = str,
    ) -> None:
        """`subfolders` are those of the model and of its tokenizer, in a pipeline."""
        self._name, self._subfolder, self._clean = name, subfolders[0], clean
        self._device, self._cap = own_device(config), bytes_of(config.memory.cap)
        try:
            self.config_file = Path(cached_file(name, "config.json", subfolder=self._subfolder))
            architecture = AutoConfig.from_pretrained(name, subfolder=self._subfolder, trust_remote_code=False)
            self._tokenizer = AutoTokenizer.from_pretrained(name, subfolder=subfolders[1], trust_remote_code=False)
        except Exception as error:  # the hub's errors, JSON's, and each class's own
            raise UserError(f"model.text_encoder: can't load {name}: {brief(error)}") from None
        if architecture.model_type not in _CLASSES:
            raise UserError(f"model.text_encoder: {name} is {architecture.model_type}; expected a T5 or CLIP model")
        if not set(self._tokenizer.get_vocab().values()) - set(self._tokenizer.all_special_ids):
            raise UserError(f"model.text_encoder: {name} has no tokenizer files")
        self._class = _CLASSES[architecture.model_type]
        text = getattr(architecture, "text_config", architecture)
        self._architecture = text
        self.width: int = text.hidden_size
        self.max_length: int = min(max_length, getattr(text, "max_position_embeddings", max_length))
        self._network: Any = None
        self._lock = threading.RLock()

    def identity(self) -> str:
        return model_digest(self.config_file)

    def working_bytes(self) -> int:
        """Its weights, as stored and in fp32."""
        with torch.device("meta"):
            return 6 * getattr(transformers, self._class)(copy.deepcopy(self._architecture)).num_parameters()

    def tokenize(self, captions: Sequence[str]) -> list[tuple[list[int], bool]]:
        """Each caption's ids, and whether it was shortened."""
        captions = list(map(self._clean, captions))
        whole = self._tokenizer(captions, verbose=False)["input_ids"]
        return [
            (ids, False)
            if len(ids) <= self.max_length
            else (self._tokenizer(caption, truncation=True, max_length=self.max_length)["input_ids"], True)
            for caption, ids in zip(captions, whole, strict=True)
        ]

    def load(self) -> None:
        with self._lock:
            if self._network is not None:
                return
            try:
                network, report = getattr(transformers, self._class).from_pretrained(
                    self._name, subfolder=self._subfolder, dtype=torch.float32, output_loading_info=True
                )
            except (OSError, ValueError, RuntimeError) as error:
                raise UserError(f"model.text_encoder: can't load {self._name}: {brief(error)}") from None
            if report["missing_keys"]:
                raise UserError(f"model.text_encoder: {self._name} lacks {min(report['missing_keys'])}")
            if self._device.type == "cuda":
                room = min(self._cap or math.inf, torch.cuda.mem_get_info(self._device)[0])
                self._device = self._device if self.working_bytes() < room else torch.device("cpu")
            self._network = network.to(self._device).eval()

    def free(self) -> None:
        with self._lock:
            self._network = None

    def encode(self, ids: list[int]) -> Tensor:
        """[tokens, width]. Alone and in fp32, so that the result depends on nothing else."""
        self.load()
        with self._lock, torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            return self._network(input_ids=torch.tensor([ids], device=self._device)).last_hidden_state[0].cpu()
