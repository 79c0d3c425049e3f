"""The second stage of Open-Sora 1.2's autoencoder. It shortens a run of latent frames, and leaves space alone."""

from typing import Literal, Self

import torch
import torch.nn.functional as F
from pydantic import BaseModel, model_validator
from torch import Tensor, nn

from isotrain.models.pretrained import Size

CHANNELS = 4


class TemporalConfig(BaseModel):
    """The defaults are the released sizes."""

    type: Literal["VAE_Temporal_SD", "VAE_Temporal"] = "VAE_Temporal_SD"
    filters: Size = 128
    channel_multipliers: tuple[Size, ...] = (1, 2, 2, 4)
    num_res_blocks: Size = 4
    num_groups: Size = 32
    temporal_downsample: tuple[bool, ...] = (False, True, True)

    @model_validator(mode="after")
    def _one_choice_between_levels(self) -> Self:
        if len(self.temporal_downsample) != len(self.channel_multipliers) - 1:
            raise ValueError("temporal_downsample needs one value fewer than channel_multipliers")
        return self

    @property
    def widths(self) -> list[int]:
        return [self.filters * multiplier for multiplier in self.channel_multipliers]

    @property
    def stride(self) -> int:
        return 2 ** sum(self.temporal_downsample)


class _Conv(nn.Module):
    """Pads with zeros: on both sides in space, and only in front in time."""

    def __init__(self, inputs: int, outputs: int, size: int = 3, stride: int = 1, bias: bool = True) -> None:
        super().__init__()
        self.conv = nn.Conv3d(inputs, outputs, size, (stride, 1, 1), (0, size // 2, size // 2), bias=bias)
        self._leading = size - stride

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(F.pad(x, (0, 0, 0, 0, self._leading, 0)))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, groups: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(groups, inputs), _Conv(inputs, outputs, bias=False)
        self.norm2, self.conv2 = nn.GroupNorm(groups, outputs), _Conv(outputs, outputs, bias=False)
        self.conv3 = nn.Identity() if inputs == outputs else _Conv(inputs, outputs, size=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        inner = self.conv1(F.silu(self.norm1(x)))
        return self.conv3(x) + self.conv2(F.silu(self.norm2(inner)))


def _blocks(inputs: int, outputs: int, config: TemporalConfig) -> nn.Sequential:
    widths = [inputs] + [outputs] * (config.num_res_blocks - 1)
    return nn.Sequential(*(_Block(width, outputs, config.num_groups) for width in widths))


class _Encoder(nn.Module):
    def __init__(self, config: TemporalConfig) -> None:
        super().__init__()
        widths = config.widths
        self.conv_in = _Conv(CHANNELS, widths[0], bias=False)
        levels = zip([widths[0], *widths[:-1]], widths, strict=True)
        self.block_res_blocks = nn.ModuleList(_blocks(inputs, outputs, config) for inputs, outputs in levels)
        halving = [level for level, halves in enumerate(config.temporal_downsample) if halves]
        self.conv_blocks = nn.ModuleDict({str(n): _Conv(widths[n], widths[n], stride=2) for n in halving})
        self.res_blocks = _blocks(widths[-1], widths[-1], config)
        self.norm1, self.conv2 = nn.GroupNorm(config.num_groups, widths[-1]), _Conv(widths[-1], 2 * CHANNELS, size=1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv_in(x)
        for level, blocks in enumerate(self.block_res_blocks):
            x = blocks(x)
            if str(level) in self.conv_blocks:
                x = self.conv_blocks[str(level)](x)
        return self.conv2(F.silu(self.norm1(self.res_blocks(x))))


class _Decoder(nn.Module):
    def __init__(self, config: TemporalConfig) -> None:
        super().__init__()
        widths = config.widths
        self.conv1, self.res_blocks = _Conv(CHANNELS, widths[-1]), _blocks(widths[-1], widths[-1], config)
        levels = zip([*widths[1:], widths[-1]], widths, strict=True)
        self.block_res_blocks = nn.ModuleList(_blocks(inputs, outputs, config) for inputs, outputs in levels)
        doubling = [level for level, halves in enumerate(config.temporal_downsample) if halves]
        self.conv_blocks = nn.ModuleDict({str(n): _Conv(widths[n + 1], 2 * widths[n + 1]) for n in doubling})
        self.norm1, self.conv_out = nn.GroupNorm(config.num_groups, widths[0]), _Conv(widths[0], CHANNELS)

    def forward(self, x: Tensor) -> Tensor:
        x = self.res_blocks(self.conv1(x))
        for level in reversed(range(len(self.block_res_blocks))):
            x = self.block_res_blocks[level](x)
            if str(level - 1) in self.conv_blocks:  # each pair of channels becomes one channel of two frames
                x = self.conv_blocks[str(level - 1)](x).unflatten(1, (-1, 2)).transpose(2, 3).flatten(2, 3)
        return self.conv_out(F.silu(self.norm1(x)))


class TemporalVAE(nn.Module):
    """On one chunk, [B, 4, T, H, W]. Its norms span all frames, so a chunk can't be cut without changing the result."""

    def __init__(self, config: TemporalConfig) -> None:
        super().__init__()
        self.stride = config.stride
        self.encoder, self.quant_conv = _Encoder(config), _Conv(2 * CHANNELS, 2 * CHANNELS, size=1)
        self.post_quant_conv, self.decoder = _Conv(CHANNELS, CHANNELS, size=1), _Decoder(config)

    def encode(self, chunk: Tensor) -> Tensor:
        """The posterior's mean and log-variance, along the channels."""
        leading = chunk.new_zeros(*chunk.shape[:2], -chunk.shape[2] % self.stride, *chunk.shape[3:])
        return self.quant_conv(self.encoder(torch.cat([leading, chunk], 2)))

    def decode(self, latent: Tensor, frames: int) -> Tensor:
        return self.decoder(self.post_quant_conv(latent))[:, :, -frames:]
