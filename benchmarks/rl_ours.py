"""`task: rl` for the benchmark: replies end at the lengths that the data gives, and generation is timed."""

import time

from isotrain.lm.generation import Prompt
from isotrain.tasks.rl.task import RLTask


def by_number(completions: list, **_) -> list[float]:
    """No reply is at its group's mean."""
    return [float(number % 2) for number in range(len(completions))]


class FixedLengths(RLTask):
    def build(self):
        policy = super().build()
        policy.network.generation_config.eos_token_id = None
        return policy

    def write_replies(self, model, questions, prompts: list[Prompt], sampling):
        started = time.perf_counter()
        pairs = zip(prompts, questions, strict=True)
        prompts = [prompt._replace(max_new_tokens=question.columns["lengths"]) for prompt, question in pairs]
        replies = super().write_replies(model, questions, prompts, sampling)
        self._generating = time.perf_counter() - started
        return replies

    def step_metrics(self, sums, weight):
        return super().step_metrics(sums, weight) | {"generating": self._generating}
