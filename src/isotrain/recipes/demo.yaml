# Teach SmolLM2-135M to turn café orders into JSON, in a few minutes on a laptop.
task: text
model:
  name: HuggingFaceTB/SmolLM2-135M
data:
  train: demo-train.jsonl
  validation: demo-validation.jsonl
train:
  batch_size: 8
  steps: 30
optimizer:
  lr: 2e-4
  warmup: 2
eval:
  every: 30
  at_start: true
  samples: 3
  max_new_tokens: 40
