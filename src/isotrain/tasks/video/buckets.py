"""Which size and length a clip is trained at, and which of its windows."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from isotrain.errors import UserError
from isotrain.randomness.keys import derive
from isotrain.tasks.video.config import Bucket

_AREAS = {"144p": 36864, "240p": 102240, "360p": 230400, "480p": 409920, "720p": 921600, "1080p": 2073600}
_AREAS |= {"2k": 3686400, "4k": 8294400}
# Height over width, as in Open-Sora.
_ASPECTS = [3 / 8, 9 / 21, 12 / 25, 1 / 2, 9 / 17, 27 / 50, 9 / 16, 5 / 8, 2 / 3, 3 / 4, 1]
_ASPECTS += [4 / 3, 3 / 2, 16 / 9, 50 / 27, 17 / 9, 2]
# A clip is enlarged only if it has this share of the bucket's pixels.
_LEAST_AREA = 0.8


class Shape(NamedTuple):
    """In pixels, before any autoencoder."""

    frames: int
    height: int
    width: int

    def __str__(self) -> str:
        unit = "frame" if self.frames == 1 else "frames"
        return f"{self.width}x{self.height}, {self.frames} {unit}"


@dataclass(frozen=True)
class Grid:
    """The shapes that the compressor and the model's patches allow: 1 + k·`frames` frames, and multiples of a side."""

    frames: int
    height: int
    width: int

    def checked_frames(self, count: int, key: str) -> int:
        if extra := (count - 1) % self.frames:
            raise UserError(
                f"{key}: the autoencoder takes {self.frames}k + 1 frames, not {count}; "
                f"the nearest are {count - extra} and {count - extra + self.frames}"
            )
        return count

    def checked_size(self, size: int | str, key: str) -> tuple[int, int]:
        """Height and width, from WIDTHxHEIGHT or the side of a square."""
        if not (match := re.fullmatch(r"([1-9]\d{0,4})(?:[x\xd7]([1-9]\d{0,4}))?", str(size))):
            raise UserError(f"{key}: expected a size such as 256 or 320x240, got {size!r}")
        width, height = int(match[1]), int(match[2] or match[1])
        if width % self.width or height % self.height:
            nearest = dict.fromkeys(
                f"{max(1, way(width / self.width)) * self.width}x{max(1, way(height / self.height)) * self.height}"
                for way in (math.floor, math.ceil)
            )
            raise UserError(
                f"{key}: {width}x{height} doesn't fit the autoencoder and the patches, "
                f"which need multiples of {self.width}x{self.height}; "
                f"the nearest valid sizes are {' and '.join(nearest)}"
            )
        return height, width

    def nearest(self, area: int, aspect: float) -> tuple[int, int]:
        sides = (math.sqrt(area * aspect), self.height), (math.sqrt(area / aspect), self.width)
        height, width = (max(1, round(side / step)) * step for side, step in sides)
        return height, width


def default_buckets(grid: Grid, usual_frames: Sequence[int] = ()) -> list[Bucket]:
    """Up to 16 patches a side, and half that for small clips; images, and half a second to two seconds at 8 fps."""
    step = math.lcm(grid.height, grid.width)
    patches = max(2, min(16, 256 // step))
    frames = sorted({1, *(1 + math.ceil((count - 1) / grid.frames) * grid.frames for count in (4, 8, 16))})
    return [Bucket(size=step * count, frames=list(usual_frames or frames)) for count in (patches, patches // 2)]


class Buckets:
    def __init__(self, settings: Sequence[Bucket], grid: Grid) -> None:
        self._grid = grid
        # By area and, for an exact size, that size: the settings of each frame count.
        self._resolutions: dict[tuple[int, tuple[int, int] | None], dict[int, Bucket]] = {}
        for number, bucket in enumerate(settings):
            key, exact = f"data.buckets.{number}", None
            if bucket.size in _AREAS:
                area = _AREAS[str(bucket.size)]
            elif re.fullmatch(r"\d+[pk]", str(bucket.size)):
                raise UserError(f"{key}.size: unknown resolution {bucket.size}; there are {', '.join(_AREAS)}")
            else:
                size = grid.checked_size(bucket.size, f"{key}.size")
                area, exact = math.prod(size), None if str(bucket.size).isdecimal() else size
            lengths = self._resolutions.setdefault((area, exact), {})
            for count in [bucket.frames] if isinstance(bucket.frames, int) else bucket.frames:
                if grid.checked_frames(count, f"{key}.frames") in lengths:
                    raise UserError(f"{key}: {bucket.size} with {count} frames is listed twice")
                lengths[count] = bucket

    def smallest_clip(self) -> Shape:
        """The shortest length of over one frame, at the smallest size that has one. An area counts as 16:9."""
        shapes = [
            Shape(frames, *(exact or self._grid.nearest(area, 9 / 16)))
            for (area, exact), lengths in self._resolutions.items()
            for frames in lengths
        ]
        return min(shapes, key=lambda shape: (shape.frames == 1, shape.height * shape.width, shape.frames))

    def choose(self, clip: Shape, is_image: bool, key: int) -> Shape | str:
        """The clip's shape in training, or why it has none. Chance moves a clip down, but never drops it."""

        def chance(*site: object) -> float:
            return derive(key, str(site)) / 2**63

        def rank(resolution: tuple[int, tuple[int, int] | None]) -> tuple[int, float]:
            area, exact = resolution
            return -area, abs(math.log(exact[0] / exact[1] / aspect)) if exact else 0

        aspect, large_enough, last_resort = clip.height / clip.width, False, None
        for area, exact in sorted(self._resolutions, key=rank):
            if area * _LEAST_AREA > clip.height * clip.width:
                continue
            large_enough, lengths = True, self._resolutions[area, exact]
            size = exact or self._grid.nearest(area, min(_ASPECTS, key=lambda ratio: abs(ratio - aspect)))
            for count in sorted(lengths, reverse=True):
                bucket = lengths[count]
                if (count == 1) != is_image or count > clip.frames or not bucket.probability:
                    continue
                last_resort = Shape(count, *size)
                if chance(area, exact, count) < bucket.offered:
                    if chance(area, exact) < bucket.probability:
                        return last_resort
                    break
        if not large_enough:
            return "smaller than every bucket"
        return last_resort or ("an image, and no bucket has 1 frame" if is_image else "shorter than every bucket")


def window_starts(available: int, length: int, windows: int, by_frame: bool) -> Sequence[int]:
    """Where a window may start. Latents of single frames can be cut anywhere, so a short clip is then kept whole."""
    last = available - length
    if by_frame and available <= windows * length:
        return range(last + 1)
    return sorted({round(number * last / (windows - 1)) for number in range(windows)}) if windows > 1 else [last // 2]
