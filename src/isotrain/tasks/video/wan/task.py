"""Fine-tuning Wan: the video task, with the parts and the conventions of a stock pipeline."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from torch import Tensor

from isotrain.config.parts import Lora
from isotrain.data.examples import Draw
from isotrain.errors import UserError
from isotrain.hub.export import under
from isotrain.hub.weight_files import WeightFiles
from isotrain.parallel.sequence import SequenceGroup
from isotrain.probing import training_fault
from isotrain.task import Rehearse, Sums
from isotrain.tasks.video.backbones import Query
from isotrain.tasks.video.buckets import Shape
from isotrain.tasks.video.captions import CaptionEncoder
from isotrain.tasks.video.config import CompressorSettings, Diffusion, WanConfig
from isotrain.tasks.video.module import Clip, Denoiser
from isotrain.tasks.video.open_compressor import open_compressor
from isotrain.tasks.video.setup import Setup
from isotrain.tasks.video.task import VideoTask
from isotrain.tasks.video.wan import adapter
from isotrain.tasks.video.wan.backbone import WanBackbone, WanDenoiser, merge_padding
from isotrain.tasks.video.wan.pipeline import INDEX, WEIGHTS, Pipeline
from isotrain.tasks.video.wan.splitting import split
from isotrain.terminal import log

_FPS = 16.0


class WanTask(VideoTask[WanConfig]):
    config_class = WanConfig

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        model, data = self.config.model, self.config.data
        self._pipeline = pipeline = Pipeline(model, self.hub)
        diffusion = model.diffusion or Diffusion()
        model = model.replace(
            lora=None if model.lora is None else adapter.resolve(model.lora, self.hub),
            diffusion=diffusion.replace(shift=float(diffusion.shift or pipeline.shift)),
        )
        self.config = self.config.replace(model=model, data=data.replace(fps=data.fps or _FPS))
        compressor = open_compressor(CompressorSettings(type="vae", name=pipeline.name), self.config, self.hub)
        backbone = WanBackbone(model, self.hub, pipeline, data.max_length)
        self._use_setup(Setup(self.config, backbone, compressor, self._open_captions))

    @classmethod
    def describe(cls) -> str:
        return "a Wan pipeline"

    def _open_captions(self, max_length: int) -> CaptionEncoder:
        subfolders = "text_encoder", "tokenizer"
        return CaptionEncoder(self._pipeline.location, max_length, self.config, subfolders, prompt_clean)

    def build(self) -> WanDenoiser:
        network, lora = self.setup.backbone.build(), self.config.model.lora
        if lora is not None:
            adapter.adapt(network, lora, self.hub, self.config.seed)
        return WanDenoiser(network, self.setup.backbone, self.setup.objective)

    def _check_first_frame(self, first_frame: Path | None, redraw: float | None) -> None:
        for option, value in [("--first-frame", first_frame), ("--redraw", redraw)]:
            if value is not None:
                raise UserError(f"{option}: has no meaning for {self.describe()}")

    def split_sequences(self, model: Denoiser, group: SequenceGroup) -> None:
        split(model.network, group)

    def skeleton(self) -> Denoiser:
        model = super().skeleton()
        merge_padding(model.network, self._why_not_fast() is None)
        return model

    def _why_not_fast(self) -> str | None:
        lora = self.config.model.lora
        return "LoRA's dropout gives each position its own mask" if lora is not None and lora.dropout else None

    def prove(self, model: Denoiser, rehearse: Rehearse, precisions: Sequence[torch.dtype]) -> dict[str, Any]:
        reason = self._why_not_fast()
        for dtype in precisions:
            reason = reason or training_fault(partial(self._probe, model, rehearse, dtype), dtype)
        merge_padding(model.network, reason is None)
        if reason is None:
            return {"path": "fast"}
        log.info(f"Plain path: attention to each position of the captions' padding, because {reason}.")
        return {"path": "plain", "path_reason": reason}

    def _probe(self, model: Denoiser, rehearse: Rehearse, dtype: torch.dtype, attempt: int, fast: bool) -> Sums:
        backbone, grid, generator = self.setup.backbone, self.setup.grid, torch.Generator().manual_seed(attempt)
        shape = Shape(1, grid.height, 3 * grid.width)
        latent = torch.randn(self.setup.compressor.latent_shape(shape), generator=generator)
        caption = torch.randn(min(3, backbone.longest_caption), backbone.width("caption_channels"), generator=generator)
        batch, draws = [Clip(Query(latent, 500, caption, None, shape, _FPS), latent, -latent)], [Draw(0, 0)]
        merge_padding(model.network, fast)
        if not rehearse.will_train:
            return {"loss": rehearse(batch, draws, dtype)["loss"]}
        return rehearse.gradients([(batch, draws)], dtype, {})

    def exported_names(self, model: Denoiser) -> list[str]:
        return [name for name in model.state_dict() if self.config.model.lora is None or ".lora_" in name]

    def export(self, model: Denoiser, weights: dict[str, Tensor], folder: Path) -> None:
        weights = under("network.", weights)
        if (lora := self.config.model.lora) is None:
            self._pipeline.write(model.network, weights, folder)
        else:
            adapter.write(weights, lora, folder)

    def weight_files(self, model: Denoiser) -> WeightFiles | None:
        return WeightFiles("network.", Path("transformer", WEIGHTS)) if self.config.model.lora is None else None

    @classmethod
    def config_for_export(cls, config: WanConfig, folder: Path) -> WanConfig:
        if (folder / INDEX).is_file():
            return config.replace(model=config.model.replace(name=str(folder), revision=None, overrides={}))
        return config.replace(model=config.model.replace(lora=Lora(adapter=str(folder))))

    def merge(self, exported: Path, folder: Path) -> None:
        if self.config.model.lora is not None:
            raise UserError("--merge: not for Wan; the stock pipeline merges with load_lora_weights and fuse_lora")
        super().merge(exported, folder)
