"""Writes the data of two recipes. For `demo`, made-up café orders with their JSON; for `grpo`, numbers to compare.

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


def write_comparisons(folder: Path) -> None:
    rng, lines = random.Random(0), []
    for _ in range(292):
        numbers = rng.sample(range(10, 100), 4)
        question = f"Which is the largest of these numbers: {', '.join(map(str, numbers))}?"
        lines.append(json.dumps({"question": question, "answer": max(numbers)}) + "\n")
    (folder / "grpo-train.jsonl").write_text("".join(lines[:192]))
    (folder / "grpo-validation.jsonl").write_text("".join(lines[192:]))


def write_orders(folder: Path) -> None:
    rng, orders = random.Random(0), {}
    while len(orders) < 264:
        orders.update([order(rng)])
    lines = [json.dumps({"prompt": prompt, "completion": ticket}) + "\n" for prompt, ticket in orders.items()]
    (folder / "demo-train.jsonl").write_text("".join(lines[:240]))
    (folder / "demo-validation.jsonl").write_text("".join(lines[240:]))


if __name__ == "__main__":
    write_orders(Path(sys.argv[1]))
    write_comparisons(Path(sys.argv[1]))
