"""Recordings, decoded to one channel at any sample rate."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from wave import Wave_write

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from isotrain import limits
from isotrain.data.containers import check_complete, check_duration, opened
from isotrain.data.media import Broken

Wave = NDArray[np.float32]

# A decoder needs some sound before the place that is asked for.
_RUN_UP_SECONDS = 1


def measure_audio(path: Path) -> dict[str, Any]:
    """Decodes it all. `samples` is the length of a channel."""
    with opened(path) as container:
        stream = _stream(container)
        if not (samples := sum(len(piece) for _, piece in _pieces(container))):
            raise Broken("it has no samples")
        if _states_its_length(container, path):
            check_complete(container, stream, samples / stream.rate)
        _check_wav_length(path)
        return {"samples": samples, "rate": stream.rate, "channels": stream.channels}


def resampled_length(samples: int, rate: int, wanted_rate: int) -> int:
    return max(1, round(samples * wanted_rate / rate))


def read_audio(path: Path, rate: int, span: range | None = None) -> Wave:
    """The mean of the channels, low-pass filtered as it is resampled. `span` counts the file's own samples."""
    with opened(path) as container:
        own_rate, kept = _stream(container).rate, [np.empty(0, np.float32)]
        start, stop = (span.start, span.stop) if span else (0, 2**62)
        for place, piece in _pieces(container, start / own_rate - _RUN_UP_SECONDS):
            if place >= stop:
                break
            kept.append(piece[max(0, start - place) : stop - place])
        if not len(wave := np.concatenate(kept)):
            raise Broken("it has no samples")
        # The filter leaves a few samples more or fewer, and a step is planned from lengths alone.
        length = resampled_length(len(span or wave), own_rate, rate)
        wave = wave if rate == own_rate else _resampled(wave, own_rate, rate)
    return np.pad(wave[:length], (0, max(0, length - len(wave))))


def write_audio(path: Path, wave: Wave, rate: int) -> None:
    """As a WAV of 16 bits, which every player knows."""
    with path.open("wb") as file, Wave_write(file) as writer:
        writer.setparams((1, 2, rate, len(wave), "NONE", ""))
        writer.writeframes((wave.clip(-1, 1) * 32767).round().astype("<i2").tobytes())


def _stream(container: InputContainer) -> Any:
    if not container.streams.audio or not container.streams.audio[0].codec_context:
        raise Broken("it holds no sound")
    if not 0 < (stream := container.streams.audio[0]).rate <= limits.SAMPLE_RATE:
        raise Broken(f"its sample rate is {stream.rate:,}, and the limit is {limits.SAMPLE_RATE:,}")
    return stream


def _pieces(container: InputContainer, seconds: float = 0) -> Iterator[tuple[int, Wave]]:
    """From about `seconds` on: the number of each piece's first sample, and the piece."""
    # Not mixed down by the resampler, whose gain depends on the layout, and which leaves some channels out.
    to_floats, stream, place = av.AudioResampler("fltp"), _stream(container), None
    if seconds > 0:
        container.seek(int(seconds / stream.time_base) + (stream.start_time or 0), stream=stream)
    for frame in container.decode(stream):
        if place is None:
            ticks = (frame.pts or 0) - (stream.start_time or 0) if seconds > 0 else 0
            place = round(ticks * stream.time_base * stream.rate)
        try:
            pieces = [each.to_ndarray().mean(0) for each in to_floats.resample(frame)]
        except ValueError:
            raise Broken("its format changes midway") from None
        for piece in pieces:
            if frame.rate != stream.rate or not np.isfinite(piece).all():
                raise Broken("its rate changes midway" if frame.rate != stream.rate else "some samples are not finite")
            yield place, piece
            check_duration((place := place + len(piece)) / stream.rate)


def _resampled(wave: Wave, own_rate: int, rate: int) -> Wave:
    resampler, frame = av.AudioResampler("fltp", rate=rate), av.AudioFrame.from_ndarray(wave[None], "fltp", "mono")
    frame.sample_rate = own_rate
    frames = [*resampler.resample(frame), *resampler.resample(None)]
    return np.concatenate([wave[:0], *(each.to_ndarray()[0] for each in frames)], dtype=np.float32)


def _states_its_length(container: InputContainer, path: Path) -> bool:
    """For a bare stream of frames, FFmpeg estimates it from the first bit rates. An mp3 may have a header for it."""
    if container.format.name != "mp3":
        return container.format.name not in ("aac", "amr")
    with path.open("rb") as file:
        tag = file.read(10)
        # An ID3 tag gives its size in four bytes of seven bits.
        tag_size = 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(tag[6:])))
        file.seek(tag_size if tag.startswith(b"ID3") else 0)
        first_frame = file.read(256)
    return any(name in first_frame for name in (b"Xing", b"Info", b"VBRI"))


def _check_wav_length(path: Path) -> None:
    """FFmpeg takes a WAV's length from the file's size, so only the header shows that it was cut."""
    with path.open("rb") as file:
        header = file.read(12)
    declared, size = int.from_bytes(header[4:8], "little"), path.stat().st_size
    # A writer that streams doesn't know the length, and puts in one near 2 or 4 GiB.
    if header[:4] + header[8:] == b"RIFFWAVE" and 1.05 * size + 1024 < declared < 0x7FFF0000:
        raise Broken(f"it is cut short: it has {size:,} of {declared:,} bytes")
