"""The commands and their arguments."""

import contextlib
import io
import json
import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option, Typer

from isotrain import recipes

if TYPE_CHECKING:
    from isotrain.config.sections import TaskConfig
    from isotrain.parallel.world import World

app = Typer(
    help="Train transformers, with the same result on any number of CPUs or GPUs.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _configs(incomplete: str) -> list[str]:
    folder = incomplete[: incomplete.rfind("/") + 1]
    files = [f"{folder}{path.name}/" if path.is_dir() else folder + path.name for path in Path(folder).glob("*")]
    files = [name for name in files if name.endswith(("/", ".yaml", ".yml"))]
    return [name for name in [*recipes.available(), *files] if name.startswith(incomplete)]


ConfigName = Annotated[
    str, Argument(metavar="CONFIG", help="A YAML file, or the name of a built-in recipe.", autocompletion=_configs)
]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Settings, such as optimizer.lr=3e-4.")]
Run = Annotated[Path, Argument(metavar="RUN", help="A run's folder, a checkpoint or an exported model.")]
Nproc = Annotated[int | None, Option(min=1, metavar="N", help="How many processes to start on this machine.")]
DeepSpeed = Annotated[Path | None, Option(metavar="JSON", help="A DeepSpeed config, whose settings to add.")]
Which = Annotated[str | None, Option(metavar="STEP|last|best", help="Use a checkpoint, not the run's model folder.")]
Weights = Annotated[
    Literal["live", "ema"] | None,
    Option(help="A checkpoint's trained weights, or their moving average. Default: ema, if the run keeps it."),
]
System = Annotated[str | None, Option(metavar="TEXT", help="A system prompt, for a chat model.")]
MaxNewTokens = Annotated[int | None, Option(min=1, help="The most tokens in an answer. Default for text: 256.")]
Temperature = Annotated[float | None, Option(min=0, help="The sampling temperature. Default: 0, which is greedy.")]
TopP = Annotated[float | None, Option(min=0, max=1, help="Nucleus sampling. Default: 1, which keeps every token.")]
Seed = Annotated[int | None, Option(min=0, help="The seed for sampling. Default: the run's.")]
Images = Annotated[list[Path] | None, Option(metavar="FILE", help="Vision: a picture. Repeatable.")]


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"isotrain {version('isotrain')}")
        raise Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def _load(config: str, overrides: list[str] | None, deepspeed: Path | None, nproc: int | None) -> "TaskConfig":
    from isotrain.commands.configure import load_config

    if deepspeed is None or "ISOTRAIN_LAUNCHED" not in os.environ:
        return load_config(config, overrides or [], deepspeed, None if "WORLD_SIZE" in os.environ else nproc)
    with contextlib.redirect_stderr(io.StringIO()):  # the process that started the ranks has shown the translation
        return load_config(config, overrides or [], deepspeed)


def _generate_arguments(task: str) -> str | None:
    """None for a user's task that can't generate."""
    from isotrain.task import Task
    from isotrain.tasks.builtin import BUILTIN
    from isotrain.tasks.custom import load_task_class
    from isotrain.tasks.user_code import names_a_file

    if task in BUILTIN:
        return BUILTIN[task].generate_arguments
    if not names_a_file(task) or load_task_class(task).generate is Task.generate:
        return None
    return f'{shlex.quote(f"task={task}")} --prompt "..."'


@app.command()
def train(
    config: ConfigName,
    overrides: Overrides = None,
    nproc: Nproc = None,
    deepspeed: DeepSpeed = None,
    profile: Annotated[bool, Option("--profile", help="Say where a step's time goes, and write a trace.")] = False,
) -> None:
    """Train a model. The same command again resumes.

    Example: isotrain train demo train.steps=20
    """
    import isotrain
    from isotrain.cli.imports import import_without_gc
    from isotrain.cli.ranks import is_first_rank, on_ranks
    from isotrain.terminal import say

    checked = _load(config, [*(overrides or []), "runtime.profile=true"] if profile else overrides, deepspeed, nproc)

    def command() -> None:
        import_without_gc("isotrain.commands.train", "isotrain.lm.task")
        arguments = _generate_arguments(checked.task)  # now: the task's file may be edited while it trains
        isotrain.train(checked)
        if is_first_rank() and arguments is not None:
            say(f"Try it: isotrain generate {shlex.quote(checked.output)} {arguments}")

    on_ranks(checked, nproc, command)


@app.command()
def verify(
    config: ConfigName,
    overrides: Overrides = None,
    nproc: Nproc = None,
    deepspeed: DeepSpeed = None,
    steps: Annotated[int, Option(min=1, help="How many updates to compare.")] = 3,
    layers: Annotated[int | None, Option(min=1, help="Use only this many of the model's layers.")] = None,
) -> None:
    """Check that these settings give the losses and gradients of one plain process. Exits with 1 if they differ.

    Example: isotrain verify demo parallel.zero=3 parallel.sequence=2 --nproc 4
    """
    import isotrain
    from isotrain.cli.ranks import is_first_rank, on_ranks
    from isotrain.commands.configure import with_layers

    checked = _load(config, overrides, deepspeed, nproc)
    if layers:
        checked = with_layers(checked, layers)

    def command() -> int:
        verdict = isotrain.verify(checked, steps=steps)
        if is_first_rank():
            print(verdict, flush=True)
        return 0 if verdict.passed else 1

    on_ranks(checked, nproc, command)


@app.command()
def plan(
    config: ConfigName,
    overrides: Overrides = None,
    nproc: Annotated[int, Option(min=1, metavar="N", help="How many processes in all, here or elsewhere.")] = 1,
    per_host: Annotated[
        int | None, Option(min=1, metavar="N", help="Processes on each host. Default: all on CPUs, 8 on GPUs.")
    ] = None,
    gpu: Annotated[
        str | None, Option(metavar="CARD", help="A GPU such as h100: find the best parallelism and its speed.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    deepspeed: DeepSpeed = None,
) -> None:
    """Forecast a run's memory, and say how to run it. Exits with 2 if it can't fit.

    Example: isotrain plan job.yaml --gpu h100 --nproc 64
    """
    checked = _load(config, overrides, deepspeed, nproc)
    from isotrain.commands.plan import plan
    from isotrain.run.folder import to_json

    forecast = plan(checked, nproc, per_host, gpu=gpu)
    print(to_json(forecast.facts) if as_json else forecast, flush=True)
    if forecast.refusal is not None:
        raise forecast.refusal


@app.command()
def prepare(config: ConfigName, overrides: Overrides = None, nproc: Nproc = None) -> None:
    """Tokenise or encode the data into the cache, on all cores, without training. The same command again resumes.

    Example: isotrain prepare job.yaml
    """
    checked = _load(config, overrides, None, nproc)
    import isotrain
    from isotrain.cli.ranks import on_ranks

    def command() -> None:
        isotrain.prepare(checked)

    on_ranks(checked.without_layout(), nproc, command)


@app.command()
def preview(
    config: ConfigName,
    overrides: Overrides = None,
    count: Annotated[int, Option(min=0, help="How many examples to show of each split.")] = 3,
) -> None:
    """Show the data as the model will see it.

    Example: isotrain preview demo --count 5
    """
    from isotrain.commands.configure import load_config

    checked = load_config(config, overrides or [])
    from isotrain.commands.preview import preview

    preview(checked, count)


@app.command("eval")
def evaluate(
    run: Annotated[Path, Argument(metavar="RUN|CONFIG", help="A run, a checkpoint, an exported model or a config.")],
    overrides: Overrides = None,
    checkpoint: Which = None,
    weights: Weights = None,
    nproc: Nproc = None,
) -> None:
    """Evaluate a run's model, and print its metrics as JSON. For a config, that is the model before any training.

    Example: isotrain eval runs/demo data.validation=test.jsonl
    """
    from isotrain.cli.ranks import with_trained_model

    def command(world: "World") -> None:
        from isotrain.commands.evaluate import evaluate
        from isotrain.commands.trained import Trained
        from isotrain.run.folder import to_json

        metrics = evaluate(Trained(run, overrides or [], checkpoint, weights, world))
        if world.is_main:
            print(to_json(metrics), flush=True)

    with_trained_model(overrides or [], nproc, command)


@app.command()
def generate(
    run: Run,
    arguments: Annotated[
        list[str] | None, Argument(metavar="[AUDIO|KEY=VALUE]...", help="Files, and settings.")
    ] = None,
    prompt: Annotated[list[str] | None, Option("--prompt", "-p", help="Repeatable. Default: standard input.")] = None,
    source: Annotated[
        str | None, Option("--input", "-i", metavar="FILE", help="A table, or a folder of recordings or pictures.")
    ] = None,
    out: Annotated[
        Path | None,
        Option("--out", "-o", help="With --input, a .jsonl file. For a video, an .mp4 or .gif (video-N.mp4)."),
    ] = None,
    system: System = None,
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    seed: Seed = None,
    image: Images = None,
    beams: Annotated[int | None, Option(min=1, help="Speech: the beam width. Default: eval.beams.")] = None,
    instruction: Annotated[str | None, Option(help="Speech: the prompt. Default: data.instruction.")] = None,
    language: Annotated[str | None, Option(help="Whisper: the spoken language. Default: as in training.")] = None,
    task: Annotated[str | None, Option(metavar="transcribe|translate", help="Whisper: what to do.")] = None,
    size: Annotated[str | None, Option(metavar="WxH", help="Video. Default: the commonest in training.")] = None,
    frames: Annotated[int | None, Option(min=1, help="Video. Default: the commonest in training.")] = None,
    fps: Annotated[float | None, Option(min=0.1, max=1000, help="Video. Default: data.fps.")] = None,
    steps: Annotated[str | None, Option(metavar="N", help="Denoising steps. Default: eval.sampler_steps.")] = None,
    guidance: Annotated[float | None, Option(min=0, help="Video: the CFG scale. Default: eval.guidance.")] = None,
    first_frame: Annotated[Path | None, Option(metavar="IMAGE", help="Video: a picture to start with.")] = None,
    redraw: Annotated[float | None, Option(min=0, max=1, help="Video: how far that picture may change.")] = None,
    option: Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="Repeatable. For your own task.")] = None,
    checkpoint: Which = None,
    weights: Weights = None,
    nproc: Nproc = None,
) -> None:
    """Let a run's model answer prompts, with text or video, score texts, or transcribe audio files.

    Example: isotrain generate runs/chat --input questions.csv --out answers.jsonl
    """
    from isotrain.errors import UserError

    files = [each for each in arguments or [] if "=" not in each or os.path.isfile(each)]  # noqa: PTH113 (the Path form raises on a long name)
    overrides = [each for each in arguments or [] if each not in files]
    if source is not None and (prompt or files):
        raise UserError(
            "--input: give it or single prompts, not both. For pictures, data.caption_prompt sets the question"
        )
    if source is None and not prompt and not files and sys.stdin.isatty():
        raise UserError("give --prompt TEXT, --input FILE, audio files, or a prompt on standard input")
    from isotrain.cli.ranks import with_trained_model
    from isotrain.config.loading import parse_overrides
    from isotrain.terminal import printable

    overrides += [] if seed is None else [f"seed={seed}"]
    options = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "system": system,
        "image": image or None,
        "beams": beams,
        "instruction": instruction,
        "language": language,
        "task": task,
        "size": size,
        "frames": frames,
        "fps": fps,
        "steps": steps,
        "guidance": guidance,
        "first_frame": first_frame,
        "redraw": redraw,
        "out": out if source is None else None,
    } | dict(parse_overrides(option or []))

    def command(world: "World") -> None:
        from isotrain.commands.answer_file import answer_file
        from isotrain.commands.generate import generate
        from isotrain.commands.trained import Trained

        trained = Trained(run, overrides, checkpoint, weights, world)
        if source is not None:
            answer_file(trained, source, out, options)
            return
        prompts = prompt or ([] if files else [world.on_main(lambda: sys.stdin.read().removesuffix("\n"))])
        for answer in generate(trained, prompts, options, files):
            if world.is_main:
                print(printable(answer), flush=True)

    with_trained_model(overrides, nproc, command)


@app.command()
def chat(
    run: Run,
    overrides: Overrides = None,
    system: System = None,
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    seed: Seed = None,
    image: Images = None,
    checkpoint: Which = None,
    weights: Weights = None,
) -> None:
    """Hold a conversation with a run's model.

    Example: isotrain chat runs/chat --system "Answer in one sentence."
    """
    from isotrain.cli.ranks import with_trained_model
    from isotrain.errors import UserError

    if "WORLD_SIZE" in os.environ:
        raise UserError("chat runs in one process; start it without torchrun")
    settings = [*(overrides or []), *([] if seed is None else [f"seed={seed}"])]
    options = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_p": top_p}

    def command(world: "World") -> None:
        from isotrain.commands.chat import chat
        from isotrain.commands.trained import Trained

        chat(Trained(run, settings, checkpoint, weights, world), options | {"system": system, "image": image or None})

    with_trained_model(settings, None, command)


@app.command()
def export(
    run: Run,
    folder: Annotated[Path, Argument(metavar="FOLDER", help="A new folder for the model and its tokenizer.")],
    overrides: Overrides = None,
    merge: Annotated[bool, Option(help="Merge a LoRA adapter into its base model.")] = False,
    dtype: Annotated[
        Literal["fp32", "bf16", "fp16"] | None, Option(help="The type of the weights. Default: as the run stored them.")
    ] = None,
    checkpoint: Which = None,
    weights: Weights = None,
    nproc: Nproc = None,
) -> None:
    """Write a run's model to a folder that transformers, PEFT or diffusers can load.

    Example: isotrain export runs/chat my-model --merge --dtype bf16
    """
    from isotrain.cli.ranks import with_trained_model
    from isotrain.terminal import say

    def command(world: "World") -> None:
        from isotrain.commands.export import export
        from isotrain.commands.trained import Trained

        export(Trained(run, overrides or [], checkpoint, weights, world), folder, merge, dtype)
        if world.is_main:
            say(f"The model is in {folder}")

    with_trained_model(overrides or [], nproc, command)


@app.command()
def report(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Run folders.")],
    out: Annotated[
        Path | None, Option("--out", "-o", help="Default: the run's report.html, or comparison.html.")
    ] = None,
) -> None:
    """Write a run's HTML report again, or compare several runs in one report.

    Example: isotrain report runs/small-lr runs/large-lr --out both.html
    """
    from isotrain.commands.report import report
    from isotrain.terminal import say

    say(f"The report is {report(runs, out)}")


@app.command()
def schema() -> None:
    """Print the JSON schema of a config, for editors.

    Example: isotrain schema > isotrain.schema.json
    """
    from isotrain.tasks.config import Config

    print(json.dumps(Config.model_json_schema(), indent=1))


@app.command()
def init(
    recipe: Annotated[str | None, Argument(metavar="[RECIPE]", help="The recipe to copy here.")] = None,
    deepspeed: Annotated[
        Path | None, Option(metavar="JSON", help="Write this DeepSpeed config as one of ours.")
    ] = None,
    nproc: Annotated[int, Option(min=1, metavar="N", help="How many GPUs that config was for.")] = 1,
) -> None:
    """List the built-in recipes, copy one out to edit, or translate a DeepSpeed config.

    Example: isotrain init chat-lora
    """
    if deepspeed is not None:
        from isotrain.commands.configure import write_translation
        from isotrain.errors import UserError

        if recipe is not None:
            raise UserError("--deepspeed: give it or a recipe, not both")
        target = Path(f"{deepspeed.stem}.yaml")
        write_translation(deepspeed, nproc, target)
        print(f"Wrote {target}. Fill in the model and the data, then: isotrain train {shlex.quote(str(target))}")
        return
    if recipe is None:
        for name, path in recipes.available().items():
            print(f"{name:<14}{recipes.describe(path)}")
        return
    copies = recipes.copy_out(recipe, Path())
    print(f"Wrote {', '.join(map(str, copies))}. Edit it, then: isotrain train {copies[0]}")
