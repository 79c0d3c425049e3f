"""From pixels to latents and back: unchanged, or through a frozen autoencoder of diffusers."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import cached_file

from isotrain.config.sections import TaskConfig
from isotrain.data.store import model_digest
from isotrain.errors import UserError
from isotrain.hub.frozen import FrozenEncoder
from isotrain.hub.loading import load_pretrained
from isotrain.hub.location import Hub, Location
from isotrain.tasks.video.buckets import Shape
from isotrain.tasks.video.config import CompressorSettings

_VIDEO_CLASSES = ["AutoencoderKLWan", "AutoencoderKLLTXVideo", "AutoencoderKLHunyuanVideo"]
# How many tensors of the first layer's size an autoencoder holds at its peak, which is at the end of decoding.
WIDEST_TENSORS = 10
_CLASSES = {"vae": ["AutoencoderKL", *_VIDEO_CLASSES], "vqvae": ["VQModel"]}


class Compressor:
    """`raw`. Pixels are uint8 [3, T, H, W]. `encode` gives what the cache keeps, and `latent` a sample from that."""

    #: It takes clips of `time_stride`·k + 1 frames.
    channels, time_stride, space_stride = 3, 1, 1
    #: The lengths of the default buckets, if they don't follow from that.
    usual_frames: Sequence[int] = ()
    #: Whether each frame is encoded alone.
    by_frame = True
    bytes_per_element = 1
    #: The memory for the activations of a batch. Raw pixels gain nothing from batches.
    batch_bytes = 0

    def identity(self) -> str:
        return "raw"

    def latent_frames(self, frames: int) -> int:
        return 1 + (frames - 1) // self.time_stride

    def latent_shape(self, shape: Shape) -> tuple[int, int, int, int]:
        height, width = shape.height // self.space_stride, shape.width // self.space_stride
        return self.channels, self.latent_frames(shape.frames), height, width

    def working_bytes(self, shape: Shape) -> int:
        """Roughly what encoding or decoding a clip holds."""
        return 0

    def activation_bytes(self, shape: Shape) -> int:
        """Of that, what grows with a batch: for one frame if they are encoded alone, and otherwise for the clip."""
        return 0

    def encode(self, pixels: Tensor) -> Tensor:
        return pixels

    def encode_all(self, clips: Sequence[Tensor]) -> list[Tensor]:
        """For clips of one shape."""
        return list(map(self.encode, clips))

    def latent(self, encoded: Tensor, generator: torch.Generator | None) -> Tensor:
        """Without a generator, the posterior's mode."""
        return signed(encoded)

    def decode(self, latent: Tensor, frames: int) -> Tensor:
        return unsigned(latent)

    def keep_loaded(self) -> None:
        pass

    def free(self) -> None:
        pass


def signed(pixels: Tensor) -> Tensor:
    return pixels / 127.5 - 1


def unsigned(pixels: Tensor) -> Tensor:
    return ((pixels.nan_to_num().clamp(-1, 1) + 1) * 127.5).round().to("cpu", torch.uint8)


def sample_of_moments(moments: Tensor, generator: torch.Generator | None) -> Tensor:
    """From the mean and the deviation, along the channels."""
    mean, deviation = moments.chunk(2)
    return mean if generator is None else mean + deviation * torch.randn(mean.shape, generator=generator)


class Autoencoder(FrozenEncoder, Compressor):
    """The cache keeps the normalised mean and deviation of a VAE, and the quantised vectors of a VQ-VAE."""

    def __init__(self, settings: CompressorSettings, config: TaskConfig, hub: Hub) -> None:
        import diffusers  # slow to import

        super().__init__(config)
        self._quantised = settings.type == "vqvae"
        self._location = hub.locate(str(settings.name), "model.compressor.name")
        self._subfolder, self.config_file, stored = find_config(self._location)
        kind = stored.get("_class_name")
        if kind not in _CLASSES[settings.type]:
            known = "; ".join(f"{each} takes {', '.join(classes)}" for each, classes in _CLASSES.items())
            raise UserError(f"model.compressor: {settings.name} holds {kind or 'no class of diffusers'}, but {known}")
        self._class, self.by_frame = getattr(diffusers, kind), kind not in _VIDEO_CLASSES
        with torch.device("meta"):
            self._skeleton = self._class.from_config(stored)
        self.channels, self.time_stride, self.space_stride = _geometry(self._skeleton)
        if stored.get("timestep_conditioning") or stored.get("in_channels", 3) % 3:
            raise UserError(f"model.compressor: {settings.name} needs other inputs than colour pixels and latents")
        self.bytes_per_element = 4 if self._quantised else 8

    def identity(self) -> str:
        return model_digest(self.config_file)

    def working_bytes(self, shape: Shape) -> int:
        return 6 * self._skeleton.num_parameters() + self.activation_bytes(shape)

    def activation_bytes(self, shape: Shape) -> int:
        settings = self._skeleton.config
        width = settings.get("base_dim") or settings.block_out_channels[0]
        # Wan's goes through a clip four frames at a time, and keeps two of each layer for the next four.
        frames = 1 if self.by_frame else min(shape.frames, 8) if "base_dim" in settings else shape.frames
        pixels = shape.height * shape.width // (settings.get("patch_size") or 1) ** 2
        return 4 * WIDEST_TENSORS * width * frames * pixels

    def load_network(self) -> nn.Module:
        network, _ = load_pretrained(self._class, self._location, "model.compressor.name", subfolder=self._subfolder)
        statistics = (0.0, 1.0) if self._quantised else _statistics(network)
        self._shift, self._scale = (torch.as_tensor(x).view(-1, 1, 1, 1) for x in statistics)
        return network

    def encode(self, pixels: Tensor) -> Tensor:
        return self._encode([pixels], batch_size=1)[0]

    def encode_all(self, clips: Sequence[Tensor]) -> list[Tensor]:
        batch_size = self.batch_bytes // self.activation_bytes(Shape(*clips[0].shape[1:]))
        return self._encode(clips, batch_size) if batch_size > 1 else super().encode_all(clips)

    def _encode(self, clips: Sequence[Tensor], batch_size: int) -> list[Tensor]:
        def encode_batch(network: Any, pixels: Tensor) -> Tensor:
            output = network.encode(signed(pixels))
            if self._quantised:
                return network.quantize(output.latents)[0]
            return torch.cat([output.latent_dist.mean, output.latent_dist.std], 1)

        encoded = self._apply(encode_batch, torch.stack(list(clips)), batch_size)
        if not self._quantised:
            mean, deviation = encoded.chunk(2, 1)
            encoded = torch.cat([(mean - self._shift) * self._scale, deviation * self._scale], 1)
        expected = self.latent_shape(Shape(*clips[0].shape[1:]))[1:]
        if encoded.shape[2:] != expected:
            raise UserError(f"model.compressor: its config implies latents of {expected}, not {(*encoded.shape[2:],)}")
        return list(encoded.contiguous())  # laid out as it would come from the cache

    def latent(self, encoded: Tensor, generator: torch.Generator | None) -> Tensor:
        return encoded if self._quantised else sample_of_moments(encoded, generator)

    def decode(self, latent: Tensor, frames: int) -> Tensor:
        self.load()
        plain = latent.cpu() / self._scale + self._shift
        return unsigned(self._apply(lambda network, x: network.decode(x).sample, plain[None], batch_size=1)[0])

    def _apply(self, function: Any, clips: Tensor, batch_size: int) -> Tensor:
        """[clips, C, T, H, W], from the host and back to it. `batch_size` counts frames if they are encoded alone."""
        items = clips.transpose(1, 2).flatten(0, 1) if self.by_frame else clips
        with self.running() as network:
            batches = items.to(self.device).split(batch_size)
            results = torch.cat([function(network, batch.contiguous()) for batch in batches]).cpu()
        return results.unflatten(0, (len(clips), -1)).transpose(1, 2) if self.by_frame else results


def find_config(location: Location) -> tuple[str, Path, dict[str, Any]]:
    """The autoencoder's config: at the top, or in a pipeline's subfolder."""
    name, problems = location.name, []
    for subfolder in ("", "vae", "vqvae"):
        try:
            if (file := cached_file(name, "config.json", subfolder=subfolder, revision=location.commit)) is not None:
                return subfolder, Path(file), json.loads(Path(file).read_text(encoding="utf-8"))
        except (OSError, ValueError) as error:
            problems.append(location.explain(error))
    raise UserError(f"model.compressor.name: can't load {name}: {next(iter(problems), 'it has no config.json')}")


def _geometry(network: Any) -> tuple[int, int, int]:
    """Channels, and the strides in time and space."""
    settings = network.config
    if "z_dim" in settings:
        halvings = settings.temperal_downsample
        return settings.z_dim, 2 ** sum(halvings), 2 ** len(halvings) * (settings.patch_size or 1)
    if "temporal_compression_ratio" in vars(network):
        return settings.latent_channels, network.temporal_compression_ratio, network.spatial_compression_ratio
    return settings.get("vq_embed_dim") or settings.latent_channels, 1, 2 ** (len(settings.block_out_channels) - 1)


def _statistics(network: Any) -> tuple[Tensor, Tensor]:
    """The shift and scale of a latent, which is (z - shift) · scale. Some classes keep them in buffers."""
    stored = dict(network.config) | dict(network.named_buffers(recurse=False))

    def value(name: str, default: float) -> Tensor:
        return torch.as_tensor(default if stored.get(name) is None else stored[name], dtype=torch.float32)

    return value("latents_mean", 0) + value("shift_factor", 0), value("scaling_factor", 1) / value("latents_std", 1)
