"""Fine-tuning Wan: the video task, with the parts and the conventions of a stock pipeline."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from torch import Tensor, nn

from isotrain.config import Compressor, Config, Diffusion, Lora
from isotrain.data.examples import Draw
from isotrain.errors import UserError
from isotrain.parallel.sequence import SequenceGroup
from isotrain.parallel.world import own_device
from isotrain.task import Rehearse, Sums
from isotrain.tasks.builtin import refuse_changed
from isotrain.tasks.notes import write_notes
from isotrain.tasks.probing import training_fault
from isotrain.tasks.video.backbones import Query
from isotrain.tasks.video.buckets import Shape
from isotrain.tasks.video.captions import CaptionEncoder
from isotrain.tasks.video.compressors import open_compressor
from isotrain.tasks.video.module import Clip, Denoiser
from isotrain.tasks.video.setup import Setup
from isotrain.tasks.video.task import VideoTask
from isotrain.tasks.video.wan import adapter
from isotrain.tasks.video.wan.backbone import WanBackbone, WanDenoiser, merge_padding
from isotrain.tasks.video.wan.pipeline import INDEX, Pipeline
from isotrain.tasks.video.wan.splitting import split
from isotrain.terminal import log

_FPS = 16.0


class _WanSetup(Setup):
    backbone: WanBackbone
    samples_posterior, encodes_empty_caption = False, True

    def _open_captions(self) -> CaptionEncoder:
        name = self.backbone.pipeline.name
        return CaptionEncoder(name, self.max_length, self._config, ("text_encoder", "tokenizer"), prompt_clean)


class WanTask(VideoTask):
    decoding_options = ("size", "frames", "fps", "steps", "guidance", "out")
    setup: _WanSetup

    def _set_up(self, exported: Path | None) -> Setup:
        config, settings = self.config, self.config.model
        if exported is not None and (exported / INDEX).is_file():
            settings.name, settings.overrides = str(exported), {}
        elif exported is not None:
            settings.lora = Lora(adapter=str(exported))
        _check(config)
        pipeline = Pipeline(settings)
        settings.lora = settings.lora and adapter.resolve(settings.lora)
        settings.diffusion = diffusion = settings.diffusion or Diffusion()
        diffusion.shift, config.data.fps = diffusion.shift or pipeline.shift, config.data.fps or _FPS
        compressor = open_compressor(Compressor(type="vae", name=pipeline.name), own_device(config), settings.commits)
        return _WanSetup(config, WanBackbone(settings, pipeline, config.data.max_length), compressor)

    def _choose_text_encoder(self, *_: object) -> None:
        """It is the pipeline's."""

    def _around(self, network: Any) -> WanDenoiser:
        if (lora := self.config.model.lora) is not None:
            adapter.adapt(network, lora, self.config.seed)
        return WanDenoiser(network, self.setup.backbone, self.setup.objective)

    def split_sequences(self, model: nn.Module, group: SequenceGroup) -> None:
        split(model.network, group)

    def skeleton(self) -> Denoiser:
        model = super().skeleton()
        merge_padding(model.network, self._obstacle() is None)
        return model

    def _obstacle(self) -> str | None:
        lora = self.config.model.lora
        return "LoRA's dropout gives each place its own mask" if lora is not None and lora.dropout else None

    def prove(self, model: nn.Module, rehearse: Rehearse, precisions: Sequence[torch.dtype]) -> dict[str, Any]:
        reason = self._obstacle()
        for dtype in precisions:
            reason = reason or training_fault(partial(self._probe, model, rehearse, dtype), dtype)
        merge_padding(model.network, reason is None)
        if reason is None:
            return {"path": "fast"}
        log.info(f"Plain path: attention to each place of the captions' padding, because {reason}.")
        return {"path": "plain", "path_reason": reason}

    def _probe(self, model: nn.Module, rehearse: Rehearse, dtype: torch.dtype, attempt: int, fast: bool) -> Sums:
        backbone, grid, generator = self.setup.backbone, self.setup.grid, torch.Generator().manual_seed(attempt)
        shape = Shape(1, grid.height, 3 * grid.width)
        latent = torch.randn(self.setup.compressor.latent_shape(shape), generator=generator)
        caption = torch.randn(min(3, backbone.longest_caption), backbone.config.caption_channels, generator=generator)
        batch, draws = [Clip(Query(latent, 500, caption, None, shape, _FPS), latent, -latent)], [Draw(0, 0)]
        merge_padding(model.network, fast)
        if not rehearse.will_train:
            return {"loss": rehearse(batch, draws, dtype)["loss"]}
        return rehearse.gradients([(batch, draws)], dtype, {})

    def exported_names(self, model: nn.Module) -> list[str]:
        return [name for name in model.state_dict() if self.config.model.lora is None or ".lora_" in name]

    def export(self, model: nn.Module, weights: dict[str, Tensor], folder: Path) -> None:
        weights = {name.removeprefix("network."): tensor for name, tensor in weights.items()}
        if (lora := self.config.model.lora) is None:
            self.setup.backbone.pipeline.write(model.network, weights, folder)
        else:
            adapter.write(weights, lora, folder)
        write_notes(folder, self.config, self.notes())


def _check(config: Config) -> None:
    refuse_changed(config, "model.compressor model.text_encoder model.pretrained", "a Wan pipeline")
    diffusion = config.model.diffusion or Diffusion()
    if diffusion.objective != "flow" or diffusion.frame_masks:
        raise UserError("model.diffusion: Wan learns by flow, and takes no frame_masks")
