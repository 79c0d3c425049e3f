"""A data set as the loop sees it."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from isotrain.errors import UserError

if TYPE_CHECKING:
    from isotrain.data.features import FeatureCache

_MOST_WARNINGS = 100


@dataclass(frozen=True)
class Draw:
    """One use of an example. `key` seeds all that is random about it, and follows from the seed, step and index."""

    index: int
    key: int


@dataclass
class RowCounts:
    """What became of the rows of a source. Those that are not dropped are kept, so the counts always add up."""

    read: int = 0
    shortened: int = 0
    dropped: dict[str, int] = field(default_factory=Counter)
    #: What was wrong with each malformed row or broken file that was skipped.
    skipped: list[str] = field(default_factory=list)
    #: What isn't learnt as the user wrote it, each with the number of rows that it holds for.
    warnings: dict[str, int] = field(default_factory=Counter)

    def warn(self, warnings: Iterable[str]) -> None:
        """About one row."""
        for warning in sorted(warnings):
            if warning in self.warnings or len(self.warnings) < _MOST_WARNINGS:
                self.warnings[warning] = self.warnings.get(warning, 0) + 1

    def skip_malformed(self, error: UserError, limit: int) -> None:
        if self.dropped.get("malformed", 0) >= limit:
            more = f"\nThat is one more than data.max_bad_rows, {limit:,}." if limit else ""
            raise UserError(f"{error}{more or ' (data.max_bad_rows would skip such rows)'}") from None
        self.dropped["malformed"] += 1
        self.skipped.append(str(error))

    def __add__(self, other: "RowCounts") -> "RowCounts":
        dropped = Counter(self.dropped) + Counter(other.dropped)
        warnings = Counter(self.warnings) + Counter(other.warnings)
        skipped = self.skipped + other.skipped
        return RowCounts(self.read + other.read, self.shortened + other.shortened, dropped, skipped, warnings)

    @property
    def kept(self) -> int:
        return self.read - sum(self.dropped.values())

    def summary(self) -> dict[str, Any]:
        summary = {"read": self.read, "kept": self.kept, "shortened": self.shortened, "dropped": dict(self.dropped)}
        return summary | {"warnings": dict(self.warnings)} if self.warnings else summary

    def __str__(self) -> str:
        parts = [f"{self.read:,} rows read", f"{self.kept:,} kept"]
        parts += [f"{self.shortened:,} of them shortened"] if self.shortened else []
        return ", ".join(parts + [f"{count:,} dropped ({reason})" for reason, count in self.dropped.items()])


class Needs(NamedTuple):
    #: Memory while `prepare` runs; memory all through training; and disk.
    preparing_bytes: int = 0
    kept_bytes: int = 0
    cache_bytes: int = 0
    #: Memory beside the training state while samples are made.
    sampling_bytes: int = 0
    #: Like `preparing_bytes`, for work that stays on the host if a GPU has no room for it.
    movable_bytes: int = 0


class Group(NamedTuple):
    """Draws that cost less in one micro-batch than apart."""

    #: Their positions among the draws, in the order in which the batch is to have them.
    positions: list[int]
    #: What they cost together, in tokens.
    size: int


class Examples(ABC):
    """Numbered examples. Sizes and weights are known without loading anything, so a step can be planned first."""

    #: If they are a mix: for each source, the count of its examples, which follow those before, and its weight.
    mixture: Sequence[tuple[int, float]] = ()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batch(self, draws: Sequence[Draw]) -> Any:
        """The argument of the module's `forward`: tensors on the CPU, alone or in dicts, lists and named tuples."""

    def prepare(self) -> None:  # noqa: B027
        """Costly work, such as running a frozen encoder. Called once the run is known to fit, before `Task.build`.

        Rank 0 calls it first, and the other ranks once it has finished.
        """

    def frozen_features(self) -> "FeatureCache | None":
        """In the built-in tasks, what all ranks encode together before `prepare`."""
        return None

    def sketch(self, draws: Sequence[Draw]) -> Any:
        """A batch of the right shapes, for the forecast of memory. Called before `prepare`."""
        return self.batch(draws)

    def needs(self) -> Needs:
        return Needs()

    def size(self, draw: Draw) -> int:
        """What the example costs, in tokens."""
        return 1

    def weight(self, draw: Draw) -> float:
        """The example's share in the denominator of the loss, such as its count of targets."""
        return 1.0

    def bucket(self, draw: Draw) -> Hashable:
        """Only examples of one bucket, such as clips of one shape, share a micro-batch. A step may mix buckets."""
        return None

    def micro_batch_groups(self, draws: Sequence[Draw], max_tokens: float, max_samples: float) -> list[Group]:
        """Those that are to stay together, within these limits. By default each is alone."""
        return [Group([position], self.size(draw)) for position, draw in enumerate(draws)]

    def without_micro_batch_groups(self) -> "Examples":
        """For the forecast: the same examples, each computed whole. Itself if they form no groups."""
        return self

    def fingerprints(self) -> Iterable[Hashable]:
        """For each example, a value that only its copies share, to find validation examples that are trained on."""
        return ()

    def file_digests(self) -> Mapping[str, str]:
        """The name of each file by a hash of its content, to find one that both splits read."""
        return {}

    def mean_size(self, indices: range) -> float:
        """Of all examples, or of those of one source of a mix."""
        return sum(self.size(Draw(index, 0)) for index in indices) / len(indices)

    def representatives(self, count: int) -> Iterable[int]:
        """For the forecast: at least the `count` largest examples of each bucket, and one of each other size."""
        return range(len(self))

    def first_release_digest(self) -> str:
        """`digest` as the runs of the first release have recorded it."""
        return self.digest

    @property
    def digest(self) -> str:
        """A hash of the content. A resumed run, and every rank, must find the same one. By default only the count."""
        return ""

    @property
    def rows(self) -> RowCounts:
        return RowCounts(read=len(self))
