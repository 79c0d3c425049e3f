"""The commands and their arguments."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from isotrain import recipes

app = Typer(
    help="Train transformers: the same run on any layout.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigName = Annotated[str, Argument(metavar="CONFIG", help="A YAML file, or the name of a built-in recipe.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Settings, such as optimizer.lr=3e-4.")]
Run = Annotated[Path, Argument(metavar="RUN", help="The output folder of a training run.")]


@app.command()
def train(config: ConfigName, overrides: Overrides = None) -> None:
    """Train a model.

    Example: isotrain train demo train.steps=20
    """
    import isotrain
    from isotrain.terminal import say

    checked = isotrain.load_config(config, overrides or [])
    isotrain.train(checked)
    say(f'Try it: isotrain generate {shlex.quote(checked.output)} --prompt "..."')


@app.command()
def preview(
    config: ConfigName,
    overrides: Overrides = None,
    count: Annotated[int, Option(min=0, help="How many examples to show of each split.")] = 3,
) -> None:
    """Show the data as the model will see it.

    Example: isotrain preview demo --count 5
    """
    from isotrain.config_file import load_config

    checked = load_config(config, overrides or [])
    from isotrain.commands.preview import preview

    preview(checked, count)


@app.command("eval")
def evaluate(run: Run, overrides: Overrides = None) -> None:
    """Evaluate a run's model, and print its metrics as JSON.

    Example: isotrain eval runs/demo data.validation=test.jsonl
    """
    from isotrain.commands.trained import evaluate
    from isotrain.run.folder import to_json

    print(to_json(evaluate(run, overrides or [])))


@app.command()
def generate(
    run: Run,
    overrides: Overrides = None,
    prompt: Annotated[list[str] | None, Option("--prompt", "-p", help="Repeatable. Default: standard input.")] = None,
    max_new_tokens: Annotated[int, Option(min=1, help="The longest answer.")] = 256,
    temperature: Annotated[float, Option(min=0, help="0 always takes the most likely token.")] = 0.0,
) -> None:
    """Let a run's model answer prompts.

    Example: isotrain generate runs/demo --prompt "Once upon a time"
    """
    from isotrain.errors import UserError

    if not prompt and sys.stdin.isatty():
        raise UserError("give a prompt with --prompt, or on standard input")
    from isotrain.commands.trained import generate
    from isotrain.tasks.builtin import Decoding
    from isotrain.terminal import printable

    prompts = prompt or [sys.stdin.read().removesuffix("\n")]
    for answer in generate(run, prompts, Decoding(max_new_tokens, temperature), overrides or []):
        print(printable(answer), flush=True)


@app.command()
def export(
    run: Run,
    folder: Annotated[Path, Argument(metavar="FOLDER", help="A new folder for the model and its tokenizer.")],
    overrides: Overrides = None,
    merge: Annotated[bool, Option(help="Merge a LoRA adapter into its base model.")] = False,
) -> None:
    """Write a run's model for stock transformers or PEFT.

    Example: isotrain export runs/chat my-model --merge
    """
    from isotrain.commands.trained import export
    from isotrain.terminal import say

    export(run, folder, merge, overrides or [])
    say(f"The model is in {folder}")


@app.command()
def init(recipe: Annotated[str | None, Argument(metavar="[RECIPE]", help="The recipe to copy here.")] = None) -> None:
    """List the built-in recipes, or copy one out to edit.

    Example: isotrain init chat-lora
    """
    if recipe is None:
        for name, path in recipes.available().items():
            print(f"{name:<12}{recipes.describe(path)}")
        return
    copies = recipes.copy_out(recipe, Path())
    print(f"Wrote {', '.join(map(str, copies))}. Edit it, then: isotrain train {copies[0]}")
