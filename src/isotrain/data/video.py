"""Video and images: decoded upright and by timestamp, and written as mp4 or gif."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
import torch.nn.functional as F
from av.container import InputContainer
from av.sidedata.sidedata import Type
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor

from isotrain import limits
from isotrain.data.containers import check_complete, check_duration, opened
from isotrain.data.media import Broken
from isotrain.errors import UserError
from isotrain.terminal import log

# Containers round their timestamps, Matroska to milliseconds.
_ROUNDING_SECONDS = 1e-3
# By preference, with options for little loss. An LGPL build of FFmpeg lacks the first. Browsers don't play the last.
_ENCODERS = {"libx264": {"crf": "12"}, "libvpx-vp9": {"crf": "12", "b": "0"}, "mpeg4": {"qmin": "1", "qmax": "2"}}


def measure_video(path: Path) -> dict[str, Any]:
    """Decodes it all. `width` and `height` are as shown; `times` are those of the frames, and last of the end."""
    with opened(path) as container:
        starts: list[float] = []
        stream, shape, last = _stream(container), None, 0.0
        period = float(1 / (stream.average_rate or stream.guessed_rate or 25))
        for frame in container.decode(stream):
            shape = shape or _shown_size(frame, stream)
            starts.append(len(starts) * period if frame.pts is None else frame.time)
            last = float(frame.duration * stream.time_base) if frame.duration else period
            check_duration(abs(starts[-1] - starts[0]) + last)
        if shape is None:
            raise Broken("it has no frames")
        starts.sort()  # frames leave the decoder in order, but AVI labels them in the order of their packets
        times = [start - starts[0] for start in [*starts, starts[-1] + last]]
        if times[-2] < (declared := float((stream.duration or 0) * (stream.time_base or 0))) < times[-1]:
            times[-1] = declared  # reordered frames carry each other's durations
        if len(starts) > 1 or stream.frames > 1:
            check_complete(container, stream, times[-1] + (0 if stream.duration else starts[0]))
        return {"height": shape[0], "width": shape[1], "times": times}


def retime(times: ArrayLike, fps: float) -> list[int]:
    """For each tick at `fps`, the number of the frame that is showing."""
    *starts, end = np.asarray(times).tolist()
    ticks = np.arange(max(1, int(np.ceil((end - 2 * _ROUNDING_SECONDS) * fps)))) / fps
    return (np.searchsorted(starts, ticks + _ROUNDING_SECONDS, side="right") - 1).tolist()


def read_frames(path: Path, numbers: Sequence[int], size: tuple[int, int] | None = None) -> Tensor:
    """These frames, as uint8 [3, T, H, W], scaled to cover `size` (height, width) and cropped to it at the centre."""
    wanted = set(numbers)

    def pictures(container: InputContainer) -> Iterator[tuple[int, Tensor]]:
        stream = _stream(container)
        for number, frame in zip(range(max(wanted) + 1), container.decode(stream), strict=False):
            if number in wanted:
                shown = _shown_size(frame, stream)
                yield number, _cover(_upright(frame), shown, size or shown)

    with opened(path) as container:
        found = dict(pictures(container))
    if len(found) < len(wanted):
        raise Broken(f"it has no frame {max(wanted) + 1}")
    return torch.stack([found[number] for number in numbers], 1)


def _stream(container: InputContainer) -> Any:
    if not container.streams.video or not (decoder := container.streams.video[0].codec_context):
        raise Broken("it holds no video")
    if not 0 < decoder.width * decoder.height <= limits.FRAME_PIXELS:
        raise Broken(f"it can't be decoded, or its frames have more than the limit, {limits.FRAME_PIXELS:,} pixels")
    decoder.options = {"max_pixels": str(limits.FRAME_PIXELS)}  # a later frame may be larger
    return container.streams.video[0]


def _orientation(frame: av.VideoFrame) -> tuple[bool, list[int]]:
    """Whether to swap rows and columns, and which of them to reverse then. Photos can be mirrored as well as turned."""
    matrix = frame.side_data.get(Type.DISPLAYMATRIX)
    a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    swapped = abs(b) > abs(a)
    down, across = (b, c) if swapped else (d, a)
    return swapped, [axis for axis, sign in ((1, down), (2, across)) if sign < 0]


def _shown_size(frame: av.VideoFrame, stream: Any) -> tuple[int, int]:
    size = frame.height, max(1, round(frame.width * (stream.sample_aspect_ratio or 1)))
    return size[::-1] if _orientation(frame)[0] else size


def _opaque(frame: av.VideoFrame) -> Tensor:
    """[H, W, 3], laid on white. What lies under transparent pixels is whatever the editor has left there."""
    if not frame.format.has_palette and not any(component.is_alpha for component in frame.format.components):
        return torch.from_numpy(frame.to_ndarray(format="rgb24").copy())
    colours, alpha = torch.from_numpy(frame.to_ndarray(format="rgba").copy()).split([3, 1], dim=-1)
    return torch.lerp(torch.tensor(255.0), colours.float(), alpha / 255).round().byte()


def _upright(frame: av.VideoFrame) -> Tensor:
    picture = _opaque(frame).permute(2, 0, 1)
    swapped, reversed_axes = _orientation(frame)
    return (picture.mT if swapped else picture).flip(reversed_axes)


def _cover(picture: Tensor, shown: tuple[int, int], size: tuple[int, int]) -> Tensor:
    factor = max(size[0] / shown[0], size[1] / shown[1])
    scaled = [max(wanted, round(side * factor)) for side, wanted in zip(shown, size, strict=True)]
    picture = F.interpolate(picture[None], scaled, mode="bilinear", antialias=True)[0]
    top, left = ((side - wanted) // 2 for side, wanted in zip(scaled, size, strict=True))
    return picture[:, top : top + size[0], left : left + size[1]].contiguous()


@cache
def _mp4_encoder() -> str:
    name = next((name for name in _ENCODERS if name in av.codecs_available), None)
    if name is None:
        raise UserError("this FFmpeg has no encoder for mp4; run: pip install --force-reinstall --only-binary av av")
    if name != "libx264":
        log.warning(f"This FFmpeg lacks libx264, so videos are written with {name}, which fewer players know.")
    return name


def write_video(path: Path, pixels: Tensor, fps: float) -> None:
    """uint8 [3, T, H, W] as a gif, or else as mp4: in H.264, if FFmpeg can."""
    frames = pixels.permute(1, 2, 3, 0).contiguous().numpy()
    if path.suffix.lower() == ".gif":
        first, *others = map(Image.fromarray, frames)
        first.save(path, save_all=True, append_images=others, duration=max(20, round(1000 / fps)), loop=0)
        return
    encoder = _mp4_encoder()
    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        rate = Fraction(fps).limit_denominator(1001)
        stream: Any = container.add_stream(encoder, rate, {**_ENCODERS[encoder], "threads": "1"})
        stream.height, stream.width = frames.shape[1:3]
        # Every player knows 4:2:0, but in H.264 it needs even sides.
        has_odd_side = stream.height % 2 or stream.width % 2
        stream.pix_fmt = "yuv444p" if has_odd_side and encoder == "libx264" else "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
