"""Reinforcement learning: the model samples replies, rewards score them, and GRPO or RLOO learns from the scores."""
