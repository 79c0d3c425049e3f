"""Training STDiT3 or DiT to make video from text."""

from pathlib import Path
from typing import Any

from torch import Tensor

from isotrain.config.sections import Split
from isotrain.config.validation import known_part, validate
from isotrain.errors import UserError
from isotrain.hub.export import link_or_copy, under
from isotrain.hub.location import hub_references
from isotrain.hub.notes import read_notes
from isotrain.parallel.sequence import SequenceGroup
from isotrain.tasks.video.backbones import SIZES, open_backbone
from isotrain.tasks.video.captions import CaptionEncoder
from isotrain.tasks.video.config import CaptionSettings, CompressorSettings, DiTModel, DiTTaskConfig
from isotrain.tasks.video.listing import ClipList
from isotrain.tasks.video.module import Denoiser
from isotrain.tasks.video.open_compressor import open_compressor
from isotrain.tasks.video.opensora_captions import clean_caption, with_scores
from isotrain.tasks.video.setup import Setup
from isotrain.tasks.video.task import VideoTask

_DEFAULT_TEXT_ENCODER = "google/flan-t5-base"
# What made the 512-wide captions of Open-Sora's saved data sets.
_CLIP = "openai/clip-vit-base-patch32"
# An export's subfolders. Encoders from the hub go by name, and those from folders go along.
_COMPRESSOR, _TEXT_ENCODER = "compressor", "text_encoder"


class DiTTask(VideoTask[DiTTaskConfig]):
    config_class = DiTTaskConfig

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        model = self.config.model
        if model.name in SIZES:
            model = model.replace(type=model.name, name=None, pretrained=False)
        elif model.name is not None:
            model = self._with_encoders_of_export(model, Path(model.name))
        backbone = open_backbone(model, self.hub)
        compressor_settings = model.compressor or CompressorSettings()
        self.config = self.config.replace(model=model.replace(compressor=compressor_settings))
        compressor = open_compressor(compressor_settings, self.config, self.hub)
        self._use_setup(Setup(self.config, backbone, compressor, self._open_captions))

    @classmethod
    def describe(cls) -> str:
        return "STDiT3 and DiT"

    def _with_encoders_of_export(self, model: DiTModel, folder: Path) -> DiTModel:
        """Unless the config chooses others, use the encoders and the objective that an exported model learnt with."""
        notes = read_notes(folder)
        if notes is None or notes.config.shared.task != self.config.task:
            return model
        trained = validate(DiTTaskConfig, known_part(DiTTaskConfig, notes.config.tree)).model
        text_encoder, compressor = model.text_encoder, model.compressor
        if text_encoder in (None, trained.text_encoder):
            text_encoder = str(folder / _TEXT_ENCODER) if (folder / _TEXT_ENCODER).is_dir() else trained.text_encoder
        if compressor in (None, trained.compressor):
            compressor = trained.compressor
            if compressor is not None and (folder / _COMPRESSOR).is_dir():
                compressor = compressor.replace(name=str(folder / _COMPRESSOR))
        diffusion = model.diffusion or trained.diffusion
        model = model.replace(diffusion=diffusion, text_encoder=text_encoder, compressor=compressor)
        model = model.replace(captions=model.captions or trained.captions)
        for name in hub_references({"model": model.model_dump()}, DiTTaskConfig).values():
            if name in trained.commits:
                self.hub.commits.setdefault(name, trained.commits[name])
        return model

    def _choose_text_encoder(self, listing: ClipList, split: Split) -> None:
        if listing.states is not None:
            default = _CLIP if listing.states.width == 512 else None
        else:
            default = _DEFAULT_TEXT_ENCODER if split == "train" else None
        model = self.config.model
        self.config = self.config.replace(model=model.replace(text_encoder=model.text_encoder or default))

    def _open_captions(self, max_length: int) -> CaptionEncoder:
        name = self.config.model.text_encoder
        if name is None:
            raise UserError("model.text_encoder: required; name the model that encoded the captions in training")
        clean = clean_caption if self._caption_settings.clean else str
        return CaptionEncoder(self.hub.locate(name, "model.text_encoder"), max_length, self.config, clean=clean)

    @property
    def _caption_settings(self) -> CaptionSettings:
        return self.config.model.captions or CaptionSettings()

    def _encode_prompt(self, prompt: str) -> Tensor:
        return super()._encode_prompt(with_scores(prompt, self._caption_settings))

    def build(self) -> Denoiser:
        return Denoiser(self.setup.backbone.build(), self.setup.backbone, self.setup.objective)

    def split_sequences(self, model: Denoiser, group: SequenceGroup) -> None:
        model.network.sequence_group = group

    def export(self, model: Denoiser, weights: dict[str, Tensor], folder: Path) -> None:
        model.network.save_pretrained(folder, under("network.", weights))
        settings = self.config.model
        _copy_encoder(settings.compressor.name if settings.compressor else None, folder / _COMPRESSOR)
        _copy_encoder(settings.text_encoder, folder / _TEXT_ENCODER)

    @classmethod
    def config_for_export(cls, config: DiTTaskConfig, folder: Path) -> DiTTaskConfig:
        model = config.model.replace(name=str(folder), type=None, revision=None, pretrained=True, overrides={})
        return config.replace(model=model)


def _copy_encoder(name: str | None, target: Path) -> None:
    if name is None or not Path(name).is_dir():
        return
    places = [Path(name, subfolder) for subfolder in ("", "vae", "vqvae")]
    source = next(place for place in places if (place / "config.json").is_file())
    target.mkdir()
    for file in filter(Path.is_file, source.iterdir()):
        link_or_copy(file, target / file.name)
    for inner in source.glob("*/config.json"):  # Open-Sora's autoencoder may keep its image VAE's sizes there
        (target / inner.parent.name).mkdir()
        link_or_copy(inner, target / inner.relative_to(source))
