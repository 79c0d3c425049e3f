# Teach SmolLM2-135M to transcribe through whisper-tiny, on a laptop. Set data.train to a manifest.
task: speech
model:
  name: HuggingFaceTB/SmolLM2-135M
  encoder: openai/whisper-tiny
train:
  batch_size: 16
  steps: 150
optimizer:
  lr: 3e-4
  schedule: constant
eval:
  samples: 3
