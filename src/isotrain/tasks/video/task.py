"""Training a diffusion transformer to make video from text."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import count as counting
from pathlib import Path
from typing import Any

import torch
from rich.console import RenderableType
from torch import Tensor, nn

from isotrain.config import Compressor, Config, Split
from isotrain.data.examples import Examples
from isotrain.data.media import Media, naming
from isotrain.data.video import read_frames, write_video
from isotrain.errors import UserError
from isotrain.parallel.sequence import SequenceGroup
from isotrain.parallel.world import own_device
from isotrain.randomness.keys import derive
from isotrain.task import Attachment, Sample
from isotrain.tasks.builtin import BuiltinTask, Decoding, refuse_changed
from isotrain.tasks.notes import read_notes, write_notes
from isotrain.tasks.video.backbones import Query, open_backbone
from isotrain.tasks.video.buckets import Shape
from isotrain.tasks.video.compressors import open_compressor
from isotrain.tasks.video.examples import VideoExamples, frame_rate
from isotrain.tasks.video.exporting import take_encoders, write_encoders
from isotrain.tasks.video.listing import Listing, list_clips
from isotrain.tasks.video.module import Denoiser
from isotrain.tasks.video.objectives import Step
from isotrain.tasks.video.preview import preview
from isotrain.tasks.video.setup import Setup
from isotrain.terminal import counted, log

_DEFAULT_TEXT_ENCODER = "google/flan-t5-base"
# What made the 512-wide captions of Open-Sora's saved data sets.
_CLIP = "openai/clip-vit-base-patch32"


class VideoTask(BuiltinTask):
    decoding_options: tuple[str, ...] = ("size", "frames", "fps", "steps", "guidance", "first_frame", "redraw", "out")

    def __init__(self, config: Config, exported: Path | None = None) -> None:
        super().__init__(config)
        self.setup = self._set_up(exported)
        self.few_attention_shapes = not self.setup.backbone.mixes_shapes
        self.setup.sampler(Shape(1, 1, 1), config.eval.sampler_steps, "eval.sampler_steps")  # so that it fails now
        config.eval.samples = 2 if config.eval.samples is None else config.eval.samples
        self._usual_shape: Shape | None = None
        self._flops_by_size: dict[int, float] = {}
        if exported is not None and (notes := read_notes(exported)) is not None:
            self.recall(notes.learnt)

    def _set_up(self, exported: Path | None) -> Setup:
        config = self.config
        refuse_changed(config, "model.lora", "STDiT3 and DiT")
        if exported is not None:
            origin = {"name": str(exported), "type": None, "revision": None, "pretrained": True}
            config.model = config.model.model_copy(update={**origin, "overrides": {}})
        if (settings := config.model).name is not None:
            take_encoders(config, Path(settings.name))
        backbone = open_backbone(settings, settings.diffusion.caption_drop if settings.diffusion else None)
        settings.compressor = settings.compressor or Compressor()
        return Setup(config, backbone, open_compressor(settings.compressor, own_device(config), settings.commits))

    def _choose_text_encoder(self, listing: Listing, split: Split) -> None:
        settings = self.config.model
        if listing.states is not None:
            settings.text_encoder = settings.text_encoder or (_CLIP if listing.states.width == 512 else None)
        elif split == "train":
            settings.text_encoder = settings.text_encoder or _DEFAULT_TEXT_ENCODER

    def examples(self, split: Split) -> VideoExamples | None:
        if (listing := list_clips(self.config, split)) is None:
            return None
        setup = self.setup
        if listing.states is not None:
            if setup.encodes_empty_caption:
                raise UserError(f"data.{split}: this model needs its captions as text, and they are encoded")
            setup.backbone.fit("caption_channels", listing.states.width, f"data.{split}")
        self._choose_text_encoder(listing, split)
        examples = VideoExamples(listing, setup, self.config, split)
        if split == "train":
            shapes = Counter(footage.shape for footage in examples.footage)
            self._usual_shape = max(shapes, key=lambda shape: (shape.frames > 1, shapes[shape]))
            for frames, positions in map(setup.tokens, shapes):
                self._flops_by_size[frames * positions] = 3 * setup.backbone.flops(frames, positions)
        return examples

    def notes(self) -> dict[str, Any]:
        return {"shape": self._usual_shape, "caption_channels": self.setup.backbone.config.caption_channels}

    def recall(self, notes: Mapping[str, Any]) -> None:
        self._usual_shape = Shape(*notes["shape"])
        self.setup.backbone.fit("caption_channels", notes["caption_channels"], "model.name")

    def build(self) -> Denoiser:
        return self._around(self.setup.backbone.build())

    def skeleton(self) -> Denoiser:
        return self._around(self.setup.backbone.skeleton())

    def _around(self, network: Any) -> Denoiser:
        return Denoiser(network, self.setup.backbone, self.setup.objective)

    def split_sequences(self, model: nn.Module, group: SequenceGroup) -> None:
        assert isinstance(model, Denoiser)
        model.network.sequence_group = group

    def flops(self, model: nn.Module, sizes: Sequence[int], weight: float) -> float:
        return sum(self._flops_by_size[size] for size in sizes)

    def samples(self, model: nn.Module, examples: Examples) -> list[Sample]:
        assert isinstance(examples, VideoExamples) and isinstance(model, Denoiser)
        settings, shown = self.config.eval, []
        for index in counted(range(min(settings.samples or 0, len(examples))), "Sampling, video"):
            shape = examples.footage_of(index).shape
            start, redraw = self._blank(examples.caption(index), examples.empty_caption(), shape, self.setup.fps)
            steps = self.setup.sampler(shape, settings.sampler_steps, "eval.sampler_steps")
            generator = torch.Generator().manual_seed(derive(self.config.seed, "sample", index))
            latent = model.generate(start, redraw, steps, settings.guidance, generator)
            video = Attachment(".mp4", partial(self._write_sample, latent))
            shown.append(dict[str, str | Attachment](prompt=examples.captions[index], video=video))
        return list(shown)

    def _blank(self, caption: Tensor, empty: Tensor | None, shape: Shape, fps: float) -> tuple[Query, Tensor]:
        latent = torch.zeros(self.setup.compressor.latent_shape(shape))
        return Query(latent, 0, caption, None, shape, frame_rate(shape, fps), empty), torch.ones(latent.shape[1])

    def _write_sample(self, latent: Tensor, path: Path) -> None:
        write_video(path, self.setup.compressor.decode(latent), self.setup.fps)
        self.setup.free_encoders()

    def generate(self, model: nn.Module, prompt: str, decoding: Decoding, number: int) -> str:
        assert isinstance(model, Denoiser)
        setup, fps, path = self.setup, decoding.fps or self.setup.fps, _output_path(decoding.out, number)
        shape, steps = self._asked(decoding)
        [(ids, shortened)] = setup.captions.tokenize([prompt])
        if shortened:
            log.warning(f"The prompt is cut to {len(ids)} tokens, as captions were in training.")
        empty = setup.captions.encode(setup.captions.tokenize([""])[0][0]) if setup.encodes_empty_caption else None
        start, redraw = self._blank(setup.captions.encode(ids), empty, shape, fps)
        if decoding.first_frame is not None:
            with naming(Media(decoding.first_frame, "--first-frame")):
                pixels = read_frames(decoding.first_frame, [0], shape[1:])
            start.latent[:, :1] = setup.compressor.latent(setup.compressor.encode(pixels), None)
            redraw[0] = decoding.redraw or 0
        guidance = self.config.eval.guidance if decoding.guidance is None else decoding.guidance
        generator = torch.Generator().manual_seed(derive(self.config.seed, "generate", number))
        pixels = setup.compressor.decode(model.generate(start, redraw, steps, guidance, generator))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_video(path, pixels, fps)
        except OSError as error:
            raise UserError(f"--out: can't write {path}: {error.strerror}") from None
        return str(path)

    def _asked(self, decoding: Decoding) -> tuple[Shape, list[Step]]:
        setup, usual = self.setup, self._usual_shape
        assert usual is not None
        if decoding.redraw is not None and decoding.first_frame is None:
            raise UserError("--redraw: it needs --first-frame")
        if decoding.first_frame is not None and setup.backbone.patch[0] > 1:
            raise UserError("--first-frame: it needs a model with patches of one frame")
        if decoding.first_frame is not None and not any(setup.diffusion.frame_masks.values()):
            log.warning(
                "The run had no model.diffusion.frame_masks, so the model may not know how to continue a frame."
            )
        size = usual[1:] if decoding.size is None else setup.grid.checked_size(decoding.size, "--size")
        shape = Shape(setup.grid.checked_frames(decoding.frames or usual.frames, "--frames"), *size)
        return shape, setup.sampler(shape, decoding.steps or self.config.eval.sampler_steps, "--steps")

    def preview(self, examples: Examples, split: Split, count: int) -> Iterator[RenderableType]:
        assert isinstance(examples, VideoExamples)
        return preview(examples, count, Path(self.config.output).expanduser() / f"preview-{split}.png")

    def export(self, model: nn.Module, weights: dict[str, Tensor], folder: Path) -> None:
        assert isinstance(model, Denoiser)
        model.network.save_pretrained(folder, {name.removeprefix("network."): x for name, x in weights.items()})
        write_encoders(self.config.model, folder)
        write_notes(folder, self.config, self.notes())


def _output_path(asked: Path | None, number: int) -> Path:
    """Without a name, the first that is free. With one, later prompts add their number to it."""
    if asked is None:
        return next(path for n in counting(1) if not (path := Path(f"video-{n}.mp4")).exists())
    if asked.suffix.lower() not in (".mp4", ".gif"):
        raise UserError(f"--out: expected a name that ends in .mp4 or .gif, got {asked}")
    return asked.with_stem(f"{asked.stem}-{number + 1}") if number else asked
