"""What the speech LLM and Whisper share: examples that are recordings, and evaluation by what is written for them."""

import json
import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from isotrain.data.audio import write_audio
from isotrain.data.examples import Examples, RowCounts
from isotrain.errors import UserError
from isotrain.task import Attachment, Sample
from isotrain.tasks.builtin import BuiltinTask
from isotrain.tasks.speech.recordings import Listing, Recording
from isotrain.tasks.speech.scoring import error_counts, error_rates, marked_errors


class Recordings(Examples):
    def __init__(self, kept: list[Recording], listing: Listing, key: str, advice: str) -> None:
        if not kept:
            raise UserError(f"{key}: no example is left: {listing.counts}; {advice}")
        self.recordings, self._rows, self._key = kept, listing.counts, key
        self.mixture = [(sum(each.source == n for each in kept), weight) for n, weight in enumerate(listing.weights)]

    def __len__(self) -> int:
        return len(self.recordings)

    @property
    def rows(self) -> RowCounts:
        return self._rows

    def fingerprints(self) -> list[str]:
        return [each.digest for each in self.recordings]


class Transcribing(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        #: What this rank has written in evaluation, by the example's number.
        self.hypotheses: dict[int, str] = {}

    def tally(self, numbers: Sequence[int], references: Sequence[str], written: Sequence[str]) -> Counter[str]:
        counts: Counter[str] = Counter()
        for number, reference, text in zip(numbers, references, written, strict=True):
            self.hypotheses[number] = text
            counts.update(error_counts(reference, text))
        return counts


def token_budget(tokens_per_second: float, seconds: float) -> int:
    """`tokens_per_second` is that of the densest transcript in training, each clip counting a second longer."""
    return math.ceil(2 * tokens_per_second * (seconds + 1))


class Transcriber(BuiltinTask):
    best_by = "val_wer"

    @abstractmethod
    def transcribe(self, model: nn.Module, examples: Recordings, index: int) -> str: ...

    def metrics(self, sums: Mapping[str, float], weight: float) -> dict[str, float]:
        return {"val_loss": sums["loss"] / weight, "val_accuracy": sums["correct"] / weight, **error_rates(sums)}

    def records(self, model: nn.Module, examples: Examples) -> Attachment | None:
        assert isinstance(model, Transcribing) and isinstance(examples, Recordings)
        hypotheses = {number: text for own in self.world.gather(model.hypotheses) for number, text in own.items()}
        model.hypotheses.clear()
        return Attachment(".jsonl", partial(_write_transcripts, examples, hypotheses)) if hypotheses else None

    def samples(self, model: nn.Module, examples: Examples) -> list[Sample]:
        assert isinstance(examples, Recordings)
        shown: list[Sample] = []
        for index, recording in enumerate(examples.recordings[: self.config.eval.samples or 0]):
            output = self.transcribe(model, examples, index)
            given = {"file": str(recording.media.path), "reference": recording.transcript}
            audio = Attachment(".wav", partial(_write_sound, recording))
            errors = marked_errors(recording.transcript, output)
            shown.append({"audio": audio, **given, "output": output, "errors": errors})
        records = self.records(model, examples)
        return shown if records is None else [{"transcripts": records}, *shown]


def _write_sound(recording: Recording, path: Path) -> None:
    write_audio(path, recording.wave(), recording.rate)


def _write_transcripts(examples: Recordings, hypotheses: Mapping[int, str], path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        for number, recording in enumerate(examples.recordings):
            texts: dict[str, Any] = {"reference": recording.transcript, "hypothesis": hypotheses[number]}
            line = {"key": recording.key, **texts, **error_counts(**texts)}
            file.write(json.dumps(line, ensure_ascii=False) + "\n")
