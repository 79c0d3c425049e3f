"""Decodes users' pictures."""

import warnings
from pathlib import Path

from PIL import Image, ImageOps, UnidentifiedImageError

from isotrain import limits
from isotrain.data.media import Broken
from isotrain.errors import brief

SUFFIXES = (".avif", ".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
# Others, such as EPS, would have Pillow start another program.
_FORMATS = [name for suffix, name in Image.registered_extensions().items() if suffix in SUFFIXES]
# The limit that counts is ours.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def read_picture(path: Path) -> Image.Image:
    """In RGB, upright as a viewer shows it, and on white where it is transparent."""
    try:
        with Image.open(path, formats=_FORMATS) as stored:
            if stored.width * stored.height > limits.FRAME_PIXELS:
                raise Broken(f"it has more pixels than the limit, {limits.FRAME_PIXELS:,}")
            if getattr(stored, "is_animated", False) and stored.format != "MPO":  # a camera's JPEG with a preview
                raise Broken("it has several frames or pages; save each as a picture of its own")
            picture = ImageOps.exif_transpose(stored)
    except UnidentifiedImageError:
        raise Broken(f"it is no picture of the kinds {', '.join(SUFFIXES)}") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise Broken(f"it can't be read ({getattr(error, 'strerror', None) or brief(error)})") from None
    if picture.mode in ("I", "F"):
        raise Broken("its 32-bit values have no known range; save it with 8 or 16 bits")
    if picture.mode.startswith("I;16"):  # converting would clip it to white
        picture = picture.convert("I").point(lambda value: value / 257)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def measure_picture(path: Path) -> dict[str, list[int]]:
    return {"size": list(read_picture(path).size)}
