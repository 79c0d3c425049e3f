# The TL;DR pipeline's last stage: GRPO on the tldr recipe's model, against the tldr-reward recipe's scores.
# Run those two first. As in TorchRL's RLHF example, there are 1,000 rollouts of 32 summaries. That one uses PPO.
task: rl
seed: 1337
model:
  name: runs/tldr/model
  # All blocks but the last three.
  freeze: [h.0, h.1, h.2, h.3, h.4, h.5, h.6, h.7, h.8]
method:
  rewards: [runs/tldr-reward/model]
  group: 4
  max_new_tokens: 50
  beta: 0.1
data:
  train: {hub: CarperAI/openai_summarize_tldr, split: train}
  validation: {hub: CarperAI/openai_summarize_tldr, split: "valid[:200]"}
  max_length: 500
train:
  batch_size: 8
  steps: 1000
optimizer:
  lr: 5e-5
  final_lr: 5e-6
  schedule: cosine
eval:
  every: 100
  at_start: true
  group: 1
