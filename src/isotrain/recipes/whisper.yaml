# Fine-tune whisper-tiny, on a laptop. Set data.train to a manifest, and data.language unless it is English.
task: speech
model:
  name: openai/whisper-tiny
train:
  batch_size: 4
  steps: 100
optimizer:
  lr: 5e-5
  warmup: 10
  schedule: linear
eval:
  every: 100
  samples: 3
