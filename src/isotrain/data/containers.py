"""Opens users' media files with PyAV."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer

from isotrain import limits
from isotrain.data.media import Broken

# Containers that hold their own data. A playlist or a script could make FFmpeg open other files, or URLs.
_FORMATS = (
    "aac,aiff,amr,apng,asf,au,avi,bmp_pipe,caf,flac,flv,gif,image2,ivf,jpeg_pipe,matroska,mov,mp3,mpeg,mpegts,"
    "nistsphere,ogg,png_pipe,tiff_pipe,w64,wav,webp_pipe,yuv4mpegpipe"
)
# A file that ends this much earlier than its header says was cut short. Headers are often a little off.
_SLACK_SECONDS, _SLACK_SHARE = 0.25, 0.05


@contextmanager
def opened(path: Path) -> Iterator[InputContainer]:
    try:
        with path.open("rb") as file:  # not by name, which FFmpeg would read as a URL or a pattern
            if not file.peek(1):
                raise Broken("the file is empty")
            options = {"protocol_whitelist": "none", "format_whitelist": _FORMATS}
            probing = {"max_pixels": str(limits.FRAME_PIXELS)}
            with av.open(file, "r", options=probing, container_options=options, metadata_errors="replace") as container:
                check_duration((container.duration or 0) / av.time_base)
                yield container
    except av.FFmpegError as error:
        raise Broken(f"it can't be decoded ({error.strerror})") from None
    except OSError as error:
        raise Broken(f"it can't be read ({error.strerror})") from None


def check_duration(seconds: float) -> None:
    if seconds > limits.MEDIA_SECONDS:
        raise Broken(f"it is longer than the limit, {limits.MEDIA_SECONDS // 3600} hours")


def check_complete(container: InputContainer, stream: Any, seconds: float) -> None:
    if stream.duration and stream.time_base:
        declared = float(stream.duration * stream.time_base)
    elif (clock := stream.metadata.get("DURATION", "").split(":"))[-1].replace(".", "", 1).isdecimal():
        declared = sum(float(part) * 60**power for power, part in enumerate(reversed(clock)))
    else:
        declared = (container.duration or 0) / av.time_base * (len(container.streams) == 1)
    if seconds < declared - max(_SLACK_SECONDS, _SLACK_SHARE * declared):
        raise Broken(f"it is cut short: it ends after {seconds:.2f} of {declared:.2f} seconds")
