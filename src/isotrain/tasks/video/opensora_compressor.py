"""Open-Sora 1.2's autoencoder as a compressor."""

from pathlib import Path

import torch
import xxhash
from torch import Tensor, nn

from isotrain.config.sections import TaskConfig
from isotrain.data.store import model_digest
from isotrain.hub.frozen import FrozenEncoder
from isotrain.hub.loading import explaining_load_errors
from isotrain.hub.location import Location
from isotrain.models.opensora_autoencoder import OpenSoraAutoencoder
from isotrain.models.temporal_vae import CHANNELS
from isotrain.tasks.video.buckets import Shape
from isotrain.tasks.video.compressors import WIDEST_TENSORS, Compressor, sample_of_moments, signed, unsigned

_KEY = "model.compressor.name"


class OpenSoraCompressor(FrozenEncoder, Compressor):
    """The cache keeps the normalised mean and deviation of the second stage.

    That stage depends on a sample from the first. The pixels seed it, so that it is the same cached or not.
    """

    channels, by_frame, bytes_per_element = CHANNELS, False, 8

    def __init__(self, location: Location, config_file: Path, config: TaskConfig) -> None:
        super().__init__(config)
        self._location, self._config_file, self.batch_bytes = location, config_file, 0
        with explaining_load_errors(location, _KEY):
            self._skeleton = OpenSoraAutoencoder.skeleton(location.name, location.commit)
        self._spatial_widths = self._skeleton.spatial.config.block_out_channels
        self.space_stride = 2 ** (len(self._spatial_widths) - 1)
        self.usual_frames = [1, self._skeleton.chunk_frames]

    def identity(self) -> str:
        return model_digest(self._config_file)

    def latent_frames(self, frames: int) -> int:
        return sum(self._skeleton.latent_lengths(frames))

    def working_bytes(self, shape: Shape) -> int:
        chunk_pixels = 3 * min(shape.frames, self._skeleton.chunk_frames) * shape.height * shape.width
        weights = sum(parameter.numel() for parameter in self._skeleton.parameters())
        return 6 * weights + self.activation_bytes(shape) + 3 * 4 * chunk_pixels

    def activation_bytes(self, shape: Shape) -> int:
        """The two stages take turns: one on a frame, and one on a chunk. Neither grows with the clip's length."""
        temporal, pixels = self._skeleton.temporal_config, shape.height * shape.width
        frames = temporal.stride * self._skeleton.latent_lengths(shape.frames)[0]
        of_chunk = max(temporal.widths[:2]) * frames * pixels // self.space_stride**2
        return 4 * WIDEST_TENSORS * max(self._spatial_widths[0] * pixels, of_chunk)

    def load_network(self) -> nn.Module:
        with explaining_load_errors(self._location, _KEY):
            return OpenSoraAutoencoder.from_pretrained(self._location.name, self._location.commit)

    def encode(self, pixels: Tensor) -> Tensor:
        moments = []
        with self.running() as network:
            for chunk in pixels.split(network.chunk_frames, 1):
                seed = xxhash.xxh3_64_intdigest(chunk.contiguous().numpy().data) >> 1
                frames = network.spatial_posterior(signed(chunk)[None]).sample(torch.Generator().manual_seed(seed))
                posterior = network.temporal_posterior(frames)
                moments.append(torch.cat([network.normalised(posterior.mean), posterior.std / network.scale.cpu()], 1))
        return torch.cat(moments, 2)[0]

    def latent(self, encoded: Tensor, generator: torch.Generator | None) -> Tensor:
        return sample_of_moments(encoded, generator)

    def decode(self, latent: Tensor, frames: int) -> Tensor:
        with self.running() as network:
            return torch.cat([unsigned(chunk[0]) for chunk in network.decode_chunks(latent.cpu()[None], frames)], 1)
