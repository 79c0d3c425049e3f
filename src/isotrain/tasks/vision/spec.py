"""A vision-language model before it is built."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from isotrain.errors import UserError
from isotrain.hub.export import Exporter
from isotrain.hub.location import Hub
from isotrain.hub.towers import detach_towers
from isotrain.lm.spec import CausalLMSpec
from isotrain.lm.tokenizer import tokenizer_source
from isotrain.tasks.vision.config import VisionModel
from isotrain.tasks.vision.families import family_of
from isotrain.tasks.vision.processor import PictureProcessor
from isotrain.tasks.vision.tower import tower_parts


class VisionSpec(CausalLMSpec):
    def __init__(self, settings: VisionModel, hub: Hub, seed: int) -> None:
        super().__init__(settings, hub, seed, settings.new_tokens, settings.router_loss)
        family_of(self.architecture)
        self._unfrozen = settings.unfreeze
        if not self._unfrozen and not self._adapter_fits_whole_model:
            raise UserError(
                "model.lora.adapter: it adapts the vision tower too. Name its adapted parts in model.unfreeze, "
                "which is usually [encoder]"
            )
        self.processor = PictureProcessor(hub.locate_model(settings), self.architecture, settings.processor)
        # A base model's tokenizer may have a template that knows no pictures.
        is_models_own = (tokenizer_source(settings) or [""])[0] == "model.name"
        if self.processor.chat_template and (is_models_own or not self.tokenizer.chat_template):
            self.tokenizer.chat_template = self.processor.chat_template

    @property
    def _sets_towers_aside(self) -> bool:
        return True

    def _frozen_parts(self, towers: dict[str, nn.Module]) -> dict[str, nn.Module]:
        return tower_parts(towers, {"encoder", "projector"}.difference(self._unfrozen))

    def _set_aside(self, network: Any, towers: dict[str, nn.Module]) -> dict[str, Tensor]:
        for kind in self._unfrozen:
            if not any(p.requires_grad for part in tower_parts(towers, [kind]).values() for p in part.parameters()):
                raise UserError(f"model.unfreeze: the adapter reaches no linear layer of the {kind}; leave it out")
        return {} if self._unfrozen else detach_towers(network, towers)

    def write_companions(self, exporter: Exporter, folder: Path) -> None:
        super().write_companions(exporter, folder)
        self.processor.save(folder)
