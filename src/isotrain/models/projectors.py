"""From an audio encoder's frames to a language model's embeddings. The names of the weights are SLAM-LLM's."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

_HIDDEN = 2048


class Projector(nn.Module, ABC):
    @abstractmethod
    def forward(self, clips: Sequence[Tensor]) -> Tensor:
        """From [frames, encoder width] for each clip to the positions of all, end to end: [positions, width]."""


def _stacked(clips: Sequence[Tensor], stride: int) -> Tensor:
    """[positions, stride, width]. Frames at a clip's end that don't fill a position are left out."""
    return torch.cat([frames[: len(frames) // stride * stride] for frames in clips]).unflatten(0, (-1, stride))


class LinearProjector(Projector):
    def __init__(self, inputs: int, outputs: int, stride: int = 5) -> None:
        super().__init__()
        self.stride = stride
        self.linear1, self.linear2 = nn.Linear(stride * inputs, _HIDDEN), nn.Linear(_HIDDEN, outputs)

    def forward(self, clips: Sequence[Tensor]) -> Tensor:
        return self.linear2(self.linear1(_stacked(clips, self.stride).flatten(1)).relu())


class ConvProjector(Projector):
    def __init__(self, inputs: int, outputs: int, stride: int = 5) -> None:
        super().__init__()
        self.conv1d = nn.Conv1d(inputs, inputs, stride, stride)
        self.linear1, self.linear2 = nn.Linear(inputs, _HIDDEN), nn.Linear(_HIDDEN, outputs)

    def forward(self, clips: Sequence[Tensor]) -> Tensor:
        frames = _stacked(clips, self.conv1d.stride[0]).flatten(0, 1)
        return self.linear2(self.linear1(self.conv1d(frames.T).T.relu()).relu())


class QFormerProjector(Projector):
    """A fixed number of learnt queries that attend to a clip's frames."""

    def __init__(self, inputs: int, outputs: int, queries: int = 64, layers: int = 2) -> None:
        from transformers import Blip2QFormerConfig, Blip2QFormerModel  # slow to import

        super().__init__()
        config = Blip2QFormerConfig(encoder_hidden_size=inputs, num_hidden_layers=layers)
        self.query = nn.Parameter(torch.randn(1, queries, config.hidden_size))
        self.qformer = Blip2QFormerModel(config)
        self.linear, self.norm = nn.Linear(config.hidden_size, outputs), nn.LayerNorm(outputs)

    def forward(self, clips: Sequence[Tensor]) -> Tensor:
        outputs = [self.qformer(query_embeds=self.query, encoder_hidden_states=frames[None]) for frames in clips]
        return self.norm(self.linear(torch.cat([output.last_hidden_state[0] for output in outputs])))
