"""Open-Sora 1.2's autoencoder: an image VAE on each frame, and then a temporal one on each chunk of 17 frames."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from isotrain.models.pretrained import stored_config, stored_weights
from isotrain.models.temporal_vae import CHANNELS, TemporalConfig, TemporalVAE

MODEL_TYPE = "VideoAutoencoderPipeline"
# Upstream uses this whatever the image VAE's own scaling_factor is.
_SPATIAL_SCALE = 0.18215
# The released config names this repository for its image VAE. Only the sizes count, so it is never fetched.
_RELEASED_SPATIAL_NAME = "PixArt-alpha/pixart_sigma_sdxlvae_T5_diffusers"
_RELEASED_SPATIAL = {
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "block_out_channels": [128, 256, 512, 512],
    "layers_per_block": 2,
}


class Posterior(NamedTuple):
    mean: Tensor
    logvar: Tensor

    @classmethod
    def of(cls, moments: Tensor) -> "Posterior":
        mean, logvar = moments.chunk(2, 1)
        return cls(mean, logvar.clamp(-30, 20))

    @property
    def std(self) -> Tensor:
        return (self.logvar / 2).exp()

    def sample(self, generator: torch.Generator | None = None) -> Tensor:
        """The noise is drawn on the CPU, so it is the same for any device."""
        return self.mean + self.std * torch.randn(self.mean.shape, generator=generator).to(self.mean)


class OpenSoraAutoencoder(nn.Module):
    """Its state dict is upstream's. Without arguments it has the released sizes.

    Clips are [B, C, T, H, W]. They may stay on the host: one frame or one chunk at a time goes to the module's device.
    """

    scale: Tensor
    shift: Tensor

    def __init__(
        self,
        spatial: Mapping[str, Any] | None = None,
        temporal: Mapping[str, Any] | None = None,
        chunk_frames: int = 17,
    ) -> None:
        """`spatial` is the config of an `AutoencoderKL` of diffusers, and `temporal` upstream's `vae_temporal`."""
        from diffusers import AutoencoderKL  # slow to import

        super().__init__()
        self.chunk_frames, self.temporal_config = chunk_frames, TemporalConfig(**temporal or {})
        self.spatial_vae = nn.ModuleDict({"module": AutoencoderKL.from_config(dict(spatial or _RELEASED_SPATIAL))})
        self.temporal_vae = TemporalVAE(self.temporal_config)
        self.register_buffer("scale", torch.ones(1, CHANNELS, 1, 1, 1))
        self.register_buffer("shift", torch.zeros(1, CHANNELS, 1, 1, 1))

    @classmethod
    def skeleton(cls, folder: str | os.PathLike[str], revision: str | None = None) -> Self:
        """On the meta device, with the sizes of a stored one."""
        config = stored_config(folder, revision)
        named, spatial = config["vae_2d"]["from_pretrained"], None
        if named == ".":
            spatial = stored_config(folder, revision, config["vae_2d"].get("subfolder") or "")
        elif named != _RELEASED_SPATIAL_NAME:
            raise ValueError(f'vae_2d.from_pretrained is {named}; copy that config into this folder, and write "."')
        with torch.device("meta"):
            return cls(spatial, config["vae_temporal"], config["micro_frame_size"])

    @classmethod
    def from_pretrained(cls, folder: str | os.PathLike[str], revision: str | None = None) -> Self:
        """From a folder or a hub name, in fp32 and in evaluation mode. Every weight must be there."""
        model = cls.skeleton(folder, revision)
        weights = {key: x.to(torch.float32, copy=True) for key, x in stored_weights(folder, revision).items()}
        model.load_state_dict(weights, assign=True)
        return model.eval()

    @property
    def spatial(self) -> Any:
        return self.spatial_vae["module"]

    def chunk_lengths(self, frames: int) -> list[int]:
        return [min(self.chunk_frames, frames - start) for start in range(0, frames, self.chunk_frames)]

    def latent_lengths(self, frames: int) -> list[int]:
        """For each chunk. The released model makes 5 latent frames of 17, and so 15 of 51."""
        return [math.ceil(length / self.temporal_vae.stride) for length in self.chunk_lengths(frames)]

    def encode(self, pixels: Tensor, sample: bool = True, generator: torch.Generator | None = None) -> Tensor:
        """The normalised latent of pixels in [-1, 1]. Unless it is to `sample`, both stages give their mean."""

        def draw(posterior: Posterior) -> Tensor:
            return posterior.sample(generator) if sample else posterior.mean

        chunks = draw(self.spatial_posterior(pixels)).split(self.chunk_frames, 2)
        return self.normalised(torch.cat([draw(self.temporal_posterior(chunk)) for chunk in chunks], 2))

    def spatial_posterior(self, pixels: Tensor) -> Posterior:
        return Posterior.of(self._by_frame(lambda frame: self.spatial.encode(frame).latent_dist.parameters, pixels))

    def temporal_posterior(self, chunk: Tensor) -> Posterior:
        """Of up to 17 frames that were drawn from the spatial posterior."""
        return Posterior.of(self.temporal_vae.encode(_SPATIAL_SCALE * chunk.to(self.scale)).to(chunk.device))

    def normalised(self, latent: Tensor) -> Tensor:
        return (latent - self.shift.to(latent.device)) / self.scale.to(latent.device)

    def decode(self, latent: Tensor, frames: int) -> Tensor:
        """Pixels, which aren't clamped. Several numbers of `frames` have a latent of the same length."""
        return torch.cat(list(self.decode_chunks(latent, frames)), 2)

    def decode_chunks(self, latent: Tensor, frames: int) -> Iterator[Tensor]:
        lengths = self.latent_lengths(frames)
        if sum(lengths) != latent.shape[2]:
            raise ValueError(
                f"{frames} frames have {sum(lengths)} latent frames, and this latent has {latent.shape[2]}"
            )
        for chunk, length in zip(latent.split(lengths, 2), self.chunk_lengths(frames), strict=True):
            by_frame = self.temporal_vae.decode(chunk.to(self.scale) * self.scale + self.shift, length)
            yield self._by_frame(
                lambda frame: self.spatial.decode(frame).sample, (by_frame / _SPATIAL_SCALE).to(latent.device)
            )

    def _by_frame(self, function: Callable[[Tensor], Tensor], clips: Tensor) -> Tensor:
        return torch.stack(
            [function(frame.to(self.scale).contiguous()).to(clips.device) for frame in clips.unbind(2)], 2
        )
