"""What all video models share: clips as examples, samples, and `generate`."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from rich.console import RenderableType
from torch import Tensor

from isotrain.config.sections import Split
from isotrain.data.media import Media, naming
from isotrain.data.video import read_frames, write_video
from isotrain.errors import UserError
from isotrain.randomness.keys import derive
from isotrain.task import Attachment, Sample, Task
from isotrain.tasks.video.backbones import Query
from isotrain.tasks.video.buckets import Shape
from isotrain.tasks.video.config import VideoConfig
from isotrain.tasks.video.examples import VideoExamples, frame_rate
from isotrain.tasks.video.listing import ClipList, list_clips
from isotrain.tasks.video.module import Denoiser
from isotrain.tasks.video.preview import preview
from isotrain.tasks.video.setup import Setup
from isotrain.terminal import counted, log

VideoConfigT = TypeVar("VideoConfigT", bound=VideoConfig)


class VideoTask(Task[VideoConfigT, Denoiser, VideoExamples]):
    returns_whole_sums = generates_without_data = True
    takes_files = writes_text = False
    setup: Setup
    #: The commonest shape in training, which `generate` makes unless it is asked for another.
    _usual_shape: Shape

    def _use_setup(self, setup: Setup) -> None:
        """A subclass's constructor ends with this."""
        self.setup, self.config = setup, setup.config  # type: ignore[assignment]
        self.few_attention_shapes = not setup.backbone.mixes_shapes
        setup.sampler(Shape(1, 1, 1), self.config.eval.sampler_steps, "eval.sampler_steps")  # so that it fails now
        self._usual_shape = setup.buckets.smallest_clip()
        self._flops_by_size: dict[int, float] = {}

    def _choose_text_encoder(self, listing: ClipList, split: Split) -> None:
        """For a model whose default depends on the data."""

    def examples(self, split: Split) -> VideoExamples | None:
        setup, listing = self.setup, list_clips(self.config, split)
        if listing is None:
            return None
        if listing.states is not None:
            if setup.backbone.encodes_empty_caption:
                raise UserError(f"data.{split}: this model needs its captions as text, and they are encoded")
            setup.backbone.fit("caption_channels", listing.states.width, f"data.{split}")
        self._choose_text_encoder(listing, split)
        examples = VideoExamples(listing, setup, split)
        if split == "train":
            shapes = Counter(footage.shape for footage in examples.footage)
            self._usual_shape = max(shapes, key=lambda shape: (shape.frames > 1, shapes[shape]))
            for frames, positions in map(setup.tokens, shapes):
                self._flops_by_size[frames * positions] = 3 * setup.backbone.flops(frames, positions)
        return examples

    def notes(self) -> dict[str, Any]:
        return {"shape": self._usual_shape, "caption_channels": self.setup.backbone.width("caption_channels")}

    def restore_notes(self, notes: Mapping[str, Any]) -> None:
        self._usual_shape = Shape(*notes["shape"])
        self.setup.backbone.fit("caption_channels", notes["caption_channels"], "model.name")

    def flops(self, model: Denoiser, sizes: Sequence[int], weight: float) -> float:
        return sum(self._flops_by_size[size] for size in sizes)

    def samples(self, model: Denoiser, examples: VideoExamples) -> list[Sample]:
        settings = self.config.eval
        shown: list[Sample] = []
        for index in counted(range(min(settings.samples or 0, len(examples))), "Sampling, video"):
            shape = examples.footage_of(index).shape
            start, redraw = self._blank(examples.caption(index), examples.empty_caption(), shape, self.setup.fps)
            steps = self.setup.sampler(shape, settings.sampler_steps, "eval.sampler_steps")
            generator = torch.Generator().manual_seed(derive(self.config.seed, "sample", index))
            latent = model.generate(start, redraw, steps, settings.guidance, generator)
            video = Attachment(".mp4", partial(self._write_sample, latent, shape.frames))
            shown.append({"prompt": examples.captions[index], "video": video})
        return shown

    def _blank(self, caption: Tensor, empty: Tensor | None, shape: Shape, fps: float) -> tuple[Query, Tensor]:
        """A clip to start from, and how far to redraw each of its frames: wholly."""
        latent = torch.zeros(self.setup.compressor.latent_shape(shape))
        return Query(latent, 0, caption, None, shape, frame_rate(shape, fps), empty), torch.ones(latent.shape[1])

    def _write_sample(self, latent: Tensor, frames: int, path: Path) -> None:
        write_video(path, self.setup.compressor.decode(latent, frames), self.setup.fps)
        self.setup.free_encoders()

    def generate(
        self,
        model: Denoiser,
        prompt: str,
        index: int,
        *,
        size: str | None = None,
        frames: int | None = None,
        fps: float | None = None,
        steps: int | str | None = None,
        guidance: float | None = None,
        first_frame: Path | None = None,
        redraw: float | None = None,
        out: Path | None = None,
    ) -> str:
        setup, settings, path = self.setup, self.config.eval, _output_path(out, index)
        self._check_first_frame(first_frame, redraw)
        sides = self._usual_shape[1:] if size is None else setup.grid.checked_size(size, "--size")
        shape = Shape(setup.grid.checked_frames(frames or self._usual_shape.frames, "--frames"), *sides)
        sampler = setup.sampler(shape, steps or settings.sampler_steps, "--steps")
        fps, guidance = fps or setup.fps, settings.guidance if guidance is None else guidance

        empty = self._encode_prompt("") if setup.backbone.encodes_empty_caption else None
        start, redraw_by_frame = self._blank(self._encode_prompt(prompt), empty, shape, fps)
        if first_frame is not None:
            with naming(Media(first_frame, "--first-frame")):
                pixels = read_frames(first_frame, [0], shape[1:])
            start.latent[:, :1] = setup.compressor.latent(setup.compressor.encode(pixels), None)
            redraw_by_frame[0] = redraw or 0
        generator = torch.Generator().manual_seed(self.generation_key(index))
        latent = model.generate(start, redraw_by_frame, sampler, guidance, generator)
        pixels = setup.compressor.decode(latent, shape.frames)
        if not self.world.is_main:
            return str(path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_video(path, pixels, fps)
        except OSError as error:
            raise UserError(f"--out: can't write {path}: {error.strerror}") from None
        return str(path)

    def _encode_prompt(self, prompt: str) -> Tensor:
        [(ids, shortened)] = self.setup.captions.tokenize([prompt])
        if shortened:
            log.warning(f"The prompt is cut to {len(ids)} tokens, as captions were in training.")
        return self.setup.captions.encode(ids)

    def _check_first_frame(self, first_frame: Path | None, redraw: float | None) -> None:
        if first_frame is None:
            if redraw is not None:
                raise UserError("--redraw: it needs --first-frame")
        elif self.setup.backbone.patch[0] > 1:
            raise UserError("--first-frame: it needs a model whose patch size in time is 1")
        elif not any(self.setup.diffusion.frame_masks.values()):
            log.warning(
                "The run had no model.diffusion.frame_masks, so the model may not know how to continue a frame."
            )

    def preview(self, examples: VideoExamples, split: Split, count: int) -> Iterable[RenderableType]:
        return preview(
            examples, self.setup.tokens, count, Path(self.config.output).expanduser() / f"preview-{split}.png"
        )

    def read_export(self, folder: Path) -> dict[str, Tensor]:
        return {}


def _output_path(asked: Path | None, index: int) -> Path:
    """Without a name, the first that is free. With one, later prompts add their number to it."""
    if asked is None:
        return next(path for path in (Path(f"video-{n}.mp4") for n in itertools.count(1)) if not path.exists())
    if asked.suffix.lower() not in (".mp4", ".gif"):
        raise UserError(f"--out: expected a name that ends in .mp4 or .gif, got {asked}")
    return asked.with_stem(f"{asked.stem}-{index + 1}") if index else asked
