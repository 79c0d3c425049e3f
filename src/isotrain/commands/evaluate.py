"""`eval`: a trained model's metrics on validation data."""

from pathlib import Path

from isotrain.commands.data import load_examples, main_process_first
from isotrain.commands.trained import Trained
from isotrain.errors import UserError
from isotrain.files import atomic_write, unique_partial
from isotrain.run.folder import RunFolder
from isotrain.task import Attachment
from isotrain.terminal import log


def evaluate(trained: Trained) -> dict[str, float]:
    with trained.opened() as opened:
        task, config = opened.open_task()
        examples = load_examples(task, "validation", trained.world)
        if examples is None:
            raise UserError("data.validation: the run has none; add data.validation=FILE")
        main_process_first(examples.prepare, trained.world)
        opened.score_with_reference(task, config, examples)
        engine = opened.start_engine(task, config)
        engine.prove(will_train=False)
        metrics = engine.evaluate(examples)
        if (predictions := task.predictions(examples)) is not None and trained.world.is_main:
            run = RunFolder(trained.run)
            folder = run.attachments if run.summary.is_file() else Path()
            _write(predictions, folder / f"eval-{examples.digest[:8]}{predictions.suffix}")
        return metrics


def _write(predictions: Attachment, path: Path) -> None:
    try:
        with atomic_write(path, unique_partial(path)) as scratch:
            predictions.write(scratch)
        log.info(f"The result for each example is in {path}")
    except OSError as error:
        log.warning(f"can't write the result for each example to {path}: {error.strerror}")
