"""A prompt with its replies, and the pieces that such a group is computed in."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from isotrain.lm.generation import Reply
from isotrain.tasks.rl.prompts import Question
from isotrain.tasks.user_functions import as_completion

# A piece's replies have up to this many tokens, or this many times the prompt's. So a piece fits a small micro-batch,
# and computing the prompt again for each piece adds little.
_PIECE_TOKENS, _PIECE_PROMPTS = 512, 3


class Group(NamedTuple):
    question: Question
    replies: list[Reply]
    #: Decoded, without special tokens.
    texts: list[str]
    #: After a plain prompt, each with that prompt before it. Joining the two texts could double or lose a space.
    whole_texts: list[str]

    @property
    def completions(self) -> list[Any]:
        """In the form of the prompt, as TRL gives them to reward functions."""
        return [as_completion(self.question.prompt, text) for text in self.texts]


def piece_tokens(prompt_length: int) -> int:
    return max(_PIECE_TOKENS, _PIECE_PROMPTS * prompt_length)


def cut_into_pieces(prompt_length: int, reply_lengths: Sequence[int], one_by_one: bool) -> list[list[int]]:
    """The numbers of the replies in each piece. On the plain path, a forward pass takes a single one."""
    pieces: list[list[int]] = []
    room = 0
    for number, length in enumerate(reply_lengths):
        if one_by_one or length > room or not pieces:
            pieces.append([])
            room = piece_tokens(prompt_length)
        pieces[-1].append(number)
        room -= length
    return pieces
