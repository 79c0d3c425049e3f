"""Reward functions for the tests, written as they would be for TRL."""


def variety(completion_ids, **_):
    """It differs between almost any two replies."""
    return [sum(ids) % 17 / 17 for ids in completion_ids]


def low_tokens(completion_ids, **_):
    return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]
