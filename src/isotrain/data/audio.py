"""Recordings, decoded to one channel at any sample rate."""

from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from isotrain.data.media import Broken, check_complete, opened


def measure_audio(path: Path) -> dict[str, Any]:
    """Decodes it all. `samples` is the length of a channel."""
    with opened(path) as container:
        stream = _stream(container)
        samples = len(_decode(container, stream.rate))
        check_complete(container, stream, samples / stream.rate)
        _check_wav_length(path)
        return {"samples": samples, "rate": stream.rate, "channels": stream.channels}


def resampled_length(samples: int, rate: int, wanted_rate: int) -> int:
    return max(1, round(samples * wanted_rate / rate))


def read_audio(path: Path, rate: int) -> NDArray[np.float32]:
    """The mean of the channels, low-pass filtered as it is resampled."""
    with opened(path) as container:
        return _decode(container, rate)


def _stream(container: InputContainer) -> Any:
    if not container.streams.audio or not container.streams.audio[0].codec_context:
        raise Broken("it holds no sound")
    return container.streams.audio[0]


def _decode(container: InputContainer, rate: int) -> NDArray[np.float32]:
    # Not mixed down by the resampler, whose gain depends on the layout, and which leaves some channels out.
    resampler, stream, pieces, seconds = av.AudioResampler("fltp", rate=rate), _stream(container), [], 0.0
    for frame in container.decode(stream):
        seconds += frame.samples / frame.rate
        try:
            pieces += [each.to_ndarray().mean(0) for each in resampler.resample(frame)]
        except ValueError:
            raise Broken("its format changes midway") from None
    if not seconds:
        raise Broken("it has no samples")
    wave = np.concatenate([np.empty(0), *pieces, *(each.to_ndarray().mean(0) for each in resampler.resample(None))])
    if not np.isfinite(wave).all():
        raise Broken("some of its samples are not finite")
    # The filter leaves a few samples more or fewer, and a step is planned from lengths alone.
    length = resampled_length(round(seconds * stream.rate), stream.rate, rate)
    return np.pad(wave[:length], (0, max(0, length - len(wave)))).astype(np.float32)


def _check_wav_length(path: Path) -> None:
    """FFmpeg takes a WAV's length from the file's size, so only the header shows that it was cut."""
    with path.open("rb") as file:
        header = file.read(12)
    declared, size = int.from_bytes(header[4:8], "little"), path.stat().st_size
    # A writer that streams doesn't know the length, and puts in one near 2 or 4 GiB.
    if header[:4] + header[8:] == b"RIFFWAVE" and 1.05 * size + 1024 < declared < 0x7FFF0000:
        raise Broken(f"it is cut short: it has {size:,} of {declared:,} bytes")
