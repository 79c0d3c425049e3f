"""Reward functions for the tests, written as they would be for TRL."""


def variety(completion_ids, **_):
    """It differs between almost any two replies."""
    return [sum(ids) % 17 / 17 for ids in completion_ids]


def low_tokens(completion_ids, **_):
    return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]


def with_gaps(completion_ids, answer, **_):
    """Some replies have no reward, and those to the third prompt all have the same."""
    rewards = [0.35 if number == "2" else sum(ids) % 7 / 3 for ids, number in zip(completion_ids, answer, strict=True)]
    return [None if place == 1 else reward for place, reward in enumerate(rewards)]
