"""STDiT3, the video transformer of Open-Sora 1.2. Its config, state dict and results are compatible with upstream's."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from isotrain.kernels.fused import rms_norm
from isotrain.models.layers import (
    Group,
    Linear,
    Mlp,
    ScalarEmbedder,
    attend,
    attend_across,
    grid_positions,
    modulate,
    survivors,
)
from isotrain.models.pretrained import Pretrained, Size, TransformerConfig


class STDiT3Config(TransformerConfig):
    model_type: Literal["STDiT3"] = "STDiT3"
    hidden_size: Size = 1152
    #: Pairs of a spatial and a temporal block.
    depth: Size = 28
    num_heads: Size = 16
    caption_channels: Size = 4096
    model_max_length: Size = 300
    patch_size: tuple[Size, Size, Size] = (1, 2, 2)
    input_sq_size: Size = 512
    pred_sigma: bool = True
    drop_path: Annotated[float, Field(ge=0, lt=1)] = 0.0
    qk_norm: bool = True
    only_train_temporal: bool = False
    freeze_y_embedder: bool = False
    skip_y_embedder: bool = False
    # Kept for upstream's configs. None changes a result: PyTorch picks the kernels, and `sequence_group` splits.
    input_size: tuple[int | None, int | None, int | None] = (None, None, None)
    enable_flash_attn: bool = False
    enable_layernorm_kernel: bool = False
    enable_sequence_parallelism: bool = False


class _Context(NamedTuple):
    """What all blocks get alike."""

    modulation: Tensor  # [B, T or 1, 6, D]
    caption: Tensor  # [B, L, D]
    real_words: Tensor | None  # [B, L]
    cos: Tensor  # [T, 1, 1, d]
    sin: Tensor  # [T, 1, 1, d], negated in the even channels
    positions: int
    group: Group | None


class _HeadNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            return rms_norm(x, self.weight, 1e-6).to(x.dtype)
        exact = x.float()
        return (exact * torch.rsqrt(exact.square().mean(-1, keepdim=True) + 1e-6) * self.weight).to(x.dtype)


def _rotate(x: Tensor, context: _Context) -> Tensor:
    swapped = x.unflatten(-1, (x.shape[-1] // 2, 2)).flip(-1).flatten(-2)
    return torch.addcmul(x * context.cos, swapped, context.sin).to(x.dtype)


class _SelfAttention(nn.Module):
    def __init__(self, config: STDiT3Config, temporal: bool) -> None:
        super().__init__()
        width, self.heads, self.temporal = config.hidden_size, config.num_heads, temporal
        self.qkv = Linear(width, 3 * width)
        self.q_norm, self.k_norm = (_HeadNorm(width // self.heads) if config.qk_norm else nn.Identity() for _ in "qk")
        self.proj = Linear(width, width, 0 if temporal else None)

    def forward(self, z: Tensor, context: _Context) -> Tensor:
        query, key, value = self.qkv(z).unflatten(-1, (3, self.heads, z.shape[-1] // self.heads)).unbind(-3)
        query, key = self.q_norm(query), self.k_norm(key)
        if self.temporal:  # each position counts as further heads, which spares transposing frames and positions
            query, key, value = (x.flatten(2, 3) for x in (_rotate(query, context), _rotate(key, context), value))
            return self.proj(attend(query, key, value).reshape(z.shape))
        query, key, value = (x.flatten(0, 1) for x in (query, key, value))
        if context.group is None:
            return self.proj(attend(query, key, value).reshape(z.shape))
        return self.proj(attend_across(context.group, context.positions, query, key, value).reshape(z.shape))


class _CrossAttention(nn.Module):
    def __init__(self, config: STDiT3Config, temporal: bool) -> None:
        super().__init__()
        width, self.head_shape = config.hidden_size, (config.num_heads, config.hidden_size // config.num_heads)
        self.q_linear, self.kv_linear = Linear(width, width), Linear(width, 2 * width)
        self.proj = Linear(width, width, 0 if temporal else None)

    def forward(self, z: Tensor, context: _Context) -> Tensor:
        query = self.q_linear(z).flatten(1, 2).unflatten(-1, self.head_shape)
        key, value = self.kv_linear(context.caption).unflatten(-1, (2, *self.head_shape)).unbind(-3)
        return self.proj(attend(query, key, value, context.real_words).reshape(z.shape))


class _Modulated(nn.Module):
    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.scale_shift_table = nn.Parameter(torch.empty(rows, width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.scale_shift_table, std=self.scale_shift_table.shape[1] ** -0.5)


class _Block(_Modulated):
    def __init__(self, config: STDiT3Config, number: int, temporal: bool) -> None:
        width = config.hidden_size
        super().__init__(6, width)
        self.attn, self.cross_attn = _SelfAttention(config, temporal), _CrossAttention(config, temporal)
        self.mlp = Mlp(width, int(width * config.mlp_ratio), width, 0 if temporal else None)
        self.drop_path = config.drop_path * number / max(config.depth - 1, 1)

    def forward(self, z: Tensor, context: _Context) -> Tensor:
        """`z` is [B, T, S, D], where S is this rank's shard of a frame."""
        shift1, scale1, gate1, shift2, scale2, gate2 = (self.scale_shift_table + context.modulation).split(1, 2)
        if self.training and self.drop_path:
            gate1, gate2 = (gate * survivors(gate, self.drop_path) for gate in (gate1, gate2))
        z = torch.addcmul(z, gate1, self.attn(modulate(z, shift1, scale1), context))
        z = z + self.cross_attn(z, context)
        return torch.addcmul(z, gate2, self.mlp(modulate(z, shift2, scale2)))


class _FinalLayer(_Modulated):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__(2, width)
        self.linear = Linear(width, outputs)

    def forward(self, z: Tensor, time: Tensor, time_zero: Tensor, x_mask: Tensor | None) -> Tensor:
        def modulated(z: Tensor, time: Tensor) -> Tensor:
            return modulate(z, *(self.scale_shift_table + time[:, None, None]).split(1, 2))

        z = modulated(z, time)
        if x_mask is not None:  # a quirk that trained weights depend on: conditioning frames are modulated twice
            z = torch.where(x_mask[..., None, None], z, modulated(z, time_zero))
        return self.linear(z)


class _CaptionEmbedder(nn.Module):
    y_embedding: Tensor

    def __init__(self, config: STDiT3Config) -> None:
        super().__init__()
        self.y_proj = Mlp(config.caption_channels, config.hidden_size, config.hidden_size)
        null = torch.randn(config.model_max_length, config.caption_channels) * config.caption_channels**-0.5
        self.register_buffer("y_embedding", null)
        self.p = config.class_dropout_prob

    def forward(self, y: Tensor) -> Tensor:
        if self.training and self.p:  # a quirk: the null caption keeps the length of the one that it replaces
            y = torch.where(survivors(y, self.p) > 0, y, self.y_embedding[: y.shape[1]].to(y.dtype))
        return self.y_proj(y)


class _PatchEmbedder(nn.Module):
    def __init__(self, config: STDiT3Config) -> None:
        super().__init__()
        self.proj = nn.Conv3d(config.in_channels, config.hidden_size, config.patch_size, config.patch_size)

    def forward(self, patches: Tensor) -> Tensor:
        # As a product, so that a rank can embed its own patches alone.
        return F.linear(patches, self.proj.weight.flatten(1), self.proj.bias)


class _Rope(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.freqs = nn.Parameter(torch.empty(width // 2), requires_grad=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        pairs = len(self.freqs)
        self.freqs.copy_(1 / 10000 ** (torch.arange(pairs, device=self.freqs.device) / pairs))

    def forward(self, frames: int) -> tuple[Tensor, Tensor]:
        angles = torch.arange(frames, device=self.freqs.device)[:, None, None, None] * self.freqs.float()
        return angles.cos().repeat_interleave(2, -1), torch.stack([-angles.sin(), angles.sin()], -1).flatten(-2)


def _tiled(x: Tensor, rows: int) -> Tensor:
    return x if len(x) == rows else x.repeat(rows // len(x), *[1] * (x.ndim - 1))


class STDiT3(Pretrained):
    config_class = STDiT3Config
    config: STDiT3Config
    sizes: ClassVar[dict[str, dict[str, Any]]] = {
        "STDiT3-T/2": {"hidden_size": 128, "depth": 3, "num_heads": 4},
        "STDiT3-S/2": {"hidden_size": 384, "depth": 6, "num_heads": 6},
        "STDiT3-B/2": {"hidden_size": 768, "depth": 12, "num_heads": 12},
        "STDiT3-XL/2": {},
        "STDiT3-3B/2": {"hidden_size": 1872, "num_heads": 26},
    }

    def __init__(self, config: STDiT3Config) -> None:
        super().__init__()
        self.config, width = config, config.hidden_size
        self.patch_size, self.out_channels = config.patch_size, config.in_channels * (2 if config.pred_sigma else 1)
        #: Ranks that split each frame's positions. All get the same arguments, and return the whole output.
        self.sequence_group: Group | None = None
        self.rope = _Rope(width // config.num_heads)
        self.x_embedder, self.y_embedder = _PatchEmbedder(config), _CaptionEmbedder(config)
        self.t_embedder, self.fps_embedder = ScalarEmbedder(width), ScalarEmbedder(width, 0.02, 0)
        self.t_block = nn.Sequential(nn.SiLU(), Linear(width, 6 * width))
        self.spatial_blocks = nn.ModuleList(_Block(config, number, False) for number in range(config.depth))
        self.temporal_blocks = nn.ModuleList(_Block(config, number, True) for number in range(config.depth))
        self.final_layer = _FinalLayer(width, math.prod(config.patch_size) * self.out_channels)
        if config.only_train_temporal:
            self.requires_grad_(False).temporal_blocks.requires_grad_(True)
        if config.freeze_y_embedder:
            self.y_embedder.requires_grad_(False)

    def forward(
        self,
        x: Tensor,
        timestep: Tensor,
        y: Tensor,
        mask: Tensor | Sequence[int] | None = None,
        x_mask: Tensor | None = None,
        fps: Tensor | None = None,
        height: Tensor | None = None,
        width: Tensor | None = None,
    ) -> Tensor:
        """From `x` [B, C, T, H, W] to fp32 [B, C or 2C, T, H, W].

        `timestep` [B] runs from 0 to 1000. `y` [B, 1, L, E] holds the captions, and `mask` [B, L] is 1 on their real
        tokens. `x_mask` [B, T] is false on clean conditioning frames. `height` and `width` are in pixels, before any
        autoencoder, and the first sample's hold for all.
        """
        if fps is None or height is None or width is None:
            raise TypeError("STDiT3 needs fps, height and width")
        dtype, group = self.final_layer.linear.bias.dtype, self.sequence_group
        patches, (frames, rows, columns) = self._patches(x.to(dtype))
        own = group.own(rows * columns) if group else slice(None)
        positions = self._positions(rows, columns, height.to(x.device), width.to(x.device))
        z = self.x_embedder(patches[:, :, own]) + positions[own].to(dtype)

        rate = self.fps_embedder(_tiled(fps.flatten(), len(x)), dtype)
        time = time_zero = self.t_embedder(timestep, dtype) + rate
        modulation = self.t_block(time)[:, None]
        if x_mask is not None:
            time_zero = self.t_embedder(torch.zeros_like(timestep), dtype) + rate
            modulation = torch.where(x_mask[..., None], modulation, self.t_block(time_zero)[:, None])
        modulation = modulation.unflatten(-1, (6, -1)).to(dtype)
        cos, sin = self.rope(frames)
        context = _Context(modulation, *self._caption(y.to(dtype), mask), cos, sin, rows * columns, group)

        for spatial, temporal in zip(self.spatial_blocks, self.temporal_blocks, strict=True):
            z = temporal(spatial(z, context), context)
        output = self.final_layer(z, time, time_zero, x_mask).float()
        if group is not None:
            output = group.gather(output.movedim(2, 0), rows * columns).movedim(0, 2)
        output = output.reshape(len(x), frames, rows, columns, *self.patch_size, self.out_channels)
        output = output.permute(0, 7, 1, 4, 2, 5, 3, 6).flatten(6, 7).flatten(4, 5).flatten(2, 3)
        return output[:, :, : x.shape[2], : x.shape[3], : x.shape[4]].contiguous()

    def _patches(self, x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
        """[B, T, S, C · patch], padded with zeros at the far ends, and the grid of patches."""
        missing = [-size % patch for size, patch in zip(x.shape[2:], self.patch_size, strict=True)]
        x = F.pad(x, (0, missing[2], 0, missing[1], 0, missing[0]))
        for axis, patch in enumerate(self.patch_size, start=2):
            x = x.unfold(axis, patch, patch)
        return x.movedim(1, 4).flatten(4).flatten(2, 3), x.shape[2:5]

    def _positions(self, rows: int, columns: int, height: Tensor, width: Tensor) -> Tensor:
        scale = (height.flatten()[0].float() * width.flatten()[0].float()).sqrt() / self.config.input_sq_size
        base = round(math.sqrt(rows * columns))
        down, across = (torch.arange(count, device=scale.device) / scale * (base / count) for count in (rows, columns))
        return grid_positions(down, across, self.config.hidden_size)

    def _caption(self, y: Tensor, mask: Tensor | Sequence[int] | None) -> tuple[Tensor, Tensor | None]:
        if not self.config.skip_y_embedder:
            real = None if mask is None else _tiled(torch.as_tensor(mask, device=y.device), len(y)) != 0
            return self.y_embedder(y.squeeze(1)), real
        if mask is None:
            raise TypeError("with skip_y_embedder, mask must give the lengths of the packed captions")
        lengths = torch.as_tensor(mask, device=y.device).long()
        padded = pad_sequence(list(y[0].split(lengths.tolist())), batch_first=True)
        return padded, torch.arange(padded.shape[1], device=y.device) < lengths[:, None]
