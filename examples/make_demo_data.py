"""Writes the data of the `demo` recipe: made-up café orders, each with its JSON.

python examples/make_demo_data.py src/isotrain/recipes
"""

import json
import random
import sys
from pathlib import Path

NAMES = ["Ada", "Bo", "Chen", "Dara", "Eli", "Fay", "Gus", "Hana", "Ivo", "Jun", "Kai", "Lena", "Mo", "Nia", "Omar"]
DRINKS = ["latte", "mocha", "cappuccino", "espresso", "green tea", "hot chocolate", "lemonade", "flat white"]
SIZES = {"small": ["small", "little"], "medium": ["medium", "regular"], "large": ["large", "big"]}
COUNTS = ["one", "two", "three", "four", "five"]
PHRASES = [
    "Hi, it's {name}. Could I get {order}?",
    "{order} for {name}, please.",
    "{name} here, I'd love {order}.",
    "Put {order} under the name {name}.",
    "Morning! {name} wants {order}.",
    "Can you make {order}? The name is {name}.",
]


def order(rng: random.Random) -> tuple[str, str]:
    name, drink, size, count = rng.choice(NAMES), rng.choice(DRINKS), rng.choice(list(SIZES)), rng.randint(1, 5)
    wanted = f"{COUNTS[count - 1]} {rng.choice(SIZES[size])} {drink}{'s' * (count > 1)}"
    sentence = rng.choice(PHRASES).format(name=name, order=wanted)
    ticket = json.dumps({"name": name, "drink": drink, "size": size, "count": count})
    return f"Order: {sentence[0].upper()}{sentence[1:]}\nTicket:", f" {ticket}"


def main(folder: Path) -> None:
    rng, orders = random.Random(0), {}
    while len(orders) < 264:
        orders.update([order(rng)])
    lines = [json.dumps({"prompt": prompt, "completion": ticket}) + "\n" for prompt, ticket in orders.items()]
    (folder / "demo-train.jsonl").write_text("".join(lines[:240]))
    (folder / "demo-validation.jsonl").write_text("".join(lines[240:]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
