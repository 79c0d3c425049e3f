"""What the speech LLM and Whisper share: examples that are recordings, and evaluation by their transcripts."""

import json
import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor, nn

from isotrain.caching import content_key
from isotrain.config.sections import Split
from isotrain.data.audio import write_audio
from isotrain.data.examples import Draw, Examples, Needs, RowCounts
from isotrain.data.features import FeatureCache, open_features
from isotrain.data.inputs import Request
from isotrain.data.media import Media
from isotrain.data.store import Features
from isotrain.errors import UserError
from isotrain.task import Attachment, Sample, Sums, Task
from isotrain.tasks.speech.augment import Augmenter
from isotrain.tasks.speech.config import SpeechConfig
from isotrain.tasks.speech.encoders import AudioEncoderSpec
from isotrain.tasks.speech.frozen import FrozenAudioEncoder
from isotrain.tasks.speech.recordings import Excerpt, Recording, RecordingList
from isotrain.tasks.speech.scoring import error_counts, error_rates, marked_errors
from isotrain.terminal import log
from isotrain.weights.submodel import call_in_root

#: How many recordings the stock `generate` gets at once.
CLIPS_AT_ONCE = 16


class Recordings(Examples):
    """A subclass calls `keep` once it has chosen its recordings."""

    def __init__(
        self, config: SpeechConfig, spec: AudioEncoderSpec, frozen: FrozenAudioEncoder | None, split: Split
    ) -> None:
        self._spec, self._frozen, self._split = spec, frozen, split
        settings = config.data.augment if split == "train" else None
        self._augmenter = None if settings is None else Augmenter(settings, spec)
        self._features: Features | None = None
        if settings is not None and frozen is not None:
            if config.runtime.cache_features is True:
                raise UserError(
                    "runtime.cache_features: with data.augment, no two epochs have the same features; leave it out"
                )
            log.info("With data.augment, the frozen encoder runs in every step, and its output isn't cached.")

    def keep(self, kept: list[Recording], listing: RecordingList, advice: str) -> None:
        """`advice` is for the error if nothing is `kept`."""
        if not kept:
            raise UserError(f"data.{self._split}: no example is left: {listing.counts}; {advice}")
        self.recordings, self._rows = kept, listing.counts
        sizes = Counter(each.source for each in kept)
        self.mixture = [(sizes[source], weight) for source, weight in enumerate(listing.weights)]

    def __len__(self) -> int:
        return len(self.recordings)

    @property
    def rows(self) -> RowCounts:
        return self._rows

    def fingerprints(self) -> list[str]:
        return [each.digest for each in self.recordings]

    def digest_with_noise(self, *ingredients: object) -> str:
        return content_key(*ingredients, *([] if self._augmenter is None else [self._augmenter.digest]))

    @cached_property
    def _cache(self) -> FeatureCache | None:
        if self._frozen is None or self._augmenter is not None:
            return None
        return self._frozen.feature_cache(self.recordings, f"data.{self._split}")

    def frozen_features(self) -> FeatureCache | None:
        return self._cache

    def needs(self) -> Needs:
        return Needs() if self._frozen is None else self._frozen.needs(self.recordings, self._cache)

    def prepare(self) -> None:
        if self._frozen is not None:
            self._features = open_features(self._cache, self._frozen.keep_loaded)

    def samples(self, recording: Recording, key: int = 0) -> int:
        """Its length in the use that has this key. Key 0 gives the longest that it can have."""
        return recording.samples if self._augmenter is None else self._augmenter.samples(recording, key)

    def audio(self, draw: Draw) -> list[Tensor]:
        """What the frozen encoder makes of the recording; or, if the encoder trains, its input for each window."""
        if self._features is not None:
            return [self._features.tensor(draw.index)]
        recording = self.recordings[draw.index]
        if self._augmenter is None:
            windows = self._spec.inputs(recording.wave())
        else:
            windows = self._augmenter.inputs(recording, draw.key)
        if self._frozen is None:
            return windows
        return [self._frozen.encode_inputs(windows, self.samples(recording, draw.key))]

    def tokens_per_second(self, token_counts: Sequence[int]) -> float:
        """Of the densest transcript, each clip counting a second longer."""
        return max(count / (each.seconds + 1) for count, each in zip(token_counts, self.recordings, strict=True))


def drop_overlong(recording: Recording, problem: str, reason: str, config: SpeechConfig, counts: RowCounts) -> None:
    """As `data.overlong` says: an error that states the `problem`, or one more row that is dropped for `reason`."""
    if config.data.overlong == "error":
        raise UserError(f"{recording.media}: {problem}")
    counts.dropped[reason] += 1


def token_budget(tokens_per_second: float, seconds: float) -> int:
    """The longest transcript to write: twice as dense as any in training."""
    return math.ceil(2 * tokens_per_second * (seconds + 1))


def excerpt_of(request: Request) -> Excerpt:
    return request.given if isinstance(request.given, Excerpt) else Excerpt(Media(Path(request.given), ""))


SpeechConfigT = TypeVar("SpeechConfigT", bound=SpeechConfig)
ModelT = TypeVar("ModelT", bound=nn.Module)
RecordingsT = TypeVar("RecordingsT", bound=Recordings)


class TranscriptionTask(Task[SpeechConfigT, ModelT, RecordingsT]):
    """Its module has `score_and_transcribe(batch, beams)`, and its batches have `numbers` and `references`."""

    best_by = "val_wer"
    low_metric_endings = (*Task.low_metric_endings, "wer", "cer")

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        # What this rank has written in the latest evaluation, by the example's number.
        self._hypotheses: dict[int, str] = {}

    @abstractmethod
    def transcribe(self, model: ModelT, examples: RecordingsT, index: int) -> str: ...

    def evaluate_batch(self, model: Any, batch: Any) -> Sums:
        sums, hypotheses = call_in_root(model, model.score_and_transcribe, batch, self.config.eval.beams)
        counts: Counter[str] = Counter()
        for number, reference, hypothesis in zip(batch.numbers, batch.references, hypotheses, strict=True):
            self._hypotheses[number] = hypothesis
            counts.update(error_counts(reference, hypothesis))
        return sums | dict(counts)

    def metrics(self, sums: Mapping[str, float], weight: float) -> dict[str, float]:
        return {"val_loss": sums["loss"] / weight, "val_accuracy": sums["correct"] / weight, **error_rates(sums)}

    def predictions(self, examples: RecordingsT) -> Attachment | None:
        hypotheses = {number: text for own in self.world.gather(self._hypotheses) for number, text in own.items()}
        self._hypotheses.clear()
        return Attachment(".jsonl", partial(_write_transcripts, examples, hypotheses)) if hypotheses else None

    def samples(self, model: ModelT, examples: RecordingsT) -> list[Sample]:
        shown: list[Sample] = []
        for index, recording in enumerate(examples.recordings[: self.config.eval.samples or 0]):
            output = self.transcribe(model, examples, index)
            given = {"file": str(recording.media.path), "reference": recording.transcript}
            audio = Attachment(".wav", partial(_write_sound, recording))
            errors = marked_errors(recording.transcript, output)
            shown.append({"audio": audio, **given, "output": output, "errors": errors})
        transcripts = self.predictions(examples)
        return shown if transcripts is None else [{"transcripts": transcripts}, *shown]


def _write_sound(recording: Recording, path: Path) -> None:
    write_audio(path, recording.wave(), recording.rate)


def _write_transcripts(examples: Recordings, hypotheses: Mapping[int, str], path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        for number, recording in enumerate(examples.recordings):
            texts: dict[str, Any] = {"reference": recording.transcript, "hypothesis": hypotheses[number]}
            line = {"key": recording.key, **texts, **error_counts(**texts)}
            file.write(json.dumps(line, ensure_ascii=False) + "\n")
