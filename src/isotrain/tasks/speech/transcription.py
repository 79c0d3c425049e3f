"""What the speech LLM and Whisper share: evaluation by their transcripts."""

import json
from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from isotrain.data.audio import write_audio
from isotrain.data.inputs import Request
from isotrain.data.media import Media
from isotrain.task import Attachment, Sample, Sums, Task
from isotrain.tasks.speech.config import SpeechConfig
from isotrain.tasks.speech.recording_examples import Recordings
from isotrain.tasks.speech.recordings import Excerpt, Recording
from isotrain.tasks.speech.scoring import error_counts, error_rates, marked_errors
from isotrain.weights.submodel import call_in_root

#: How many recordings the stock `generate` gets at once.
CLIPS_AT_ONCE = 16
#: Every rank holds all the recordings of a batch, so their number mustn't grow with the ranks.
CLIPS_IN_MEMORY = 256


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
