"""Generated pictures of one coloured part each, and a question about it whose answer can be checked."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

QUESTION = "Which bin does this part go into?"
#: The rule is made up, so a model has to learn it. The colour, the size and the place don't matter.
BINS = {"circle": "north", "square": "east", "triangle": "south", "cross": "west"}


def draw_part(shape: str, rng: random.Random) -> Image.Image:
    width, height = rng.randint(200, 320), rng.randint(200, 320)
    picture = Image.new("RGB", (width, height), tuple(rng.randint(200, 255) for _ in range(3)))
    pen, colour, radius = ImageDraw.Draw(picture), tuple(rng.randint(0, 180) for _ in range(3)), rng.randint(35, 80)
    x, y, arm = rng.randint(radius, width - radius), rng.randint(radius, height - radius), radius // 3
    if shape == "circle":
        pen.circle((x, y), radius, colour)
    elif shape == "cross":
        pen.rectangle((x - radius, y - arm, x + radius, y + arm), colour)
        pen.rectangle((x - arm, y - radius, x + arm, y + radius), colour)
    else:
        pen.regular_polygon((x, y, radius), 4 if shape == "square" else 3, fill=colour)
    return picture


def write_parts(folder: Path, count: int, seed: int) -> Path:
    """A table in TRL's form, with each shape equally often."""
    folder.mkdir(parents=True)
    rng, table = random.Random(seed), folder / "parts.jsonl"
    with table.open("w") as file:
        for number in range(count):
            shape, path = list(BINS)[number % len(BINS)], folder / f"{number}.png"
            draw_part(shape, rng).save(path)
            prompt = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
            reply = [{"role": "assistant", "content": [{"type": "text", "text": f"The {BINS[shape]} bin."}]}]
            print(json.dumps({"image": str(path), "prompt": prompt, "completion": reply}), file=file)
    return table
