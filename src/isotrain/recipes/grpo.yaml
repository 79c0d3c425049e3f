# Teach SmolLM2-135M-Instruct by GRPO to name the largest of four numbers, in under ten minutes on a laptop.
# A reply is right if its last number is the row's answer. So the model also has to learn to get to the point.
task: rl
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
method:
  rewards: [final_number]
  group: 8
  max_new_tokens: 16
data:
  train: grpo-train.jsonl
  validation: grpo-validation.jsonl
train:
  batch_size: 8
  steps: 24
optimizer:
  lr: 2e-5
eval:
  at_start: true
  every: 8
  group: 1
  samples: 2
