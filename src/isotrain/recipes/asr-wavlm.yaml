# SLAM-LLM's LibriSpeech set-up, on GPUs: a projector between WavLM-large and Vicuna-7B, both frozen.
task: speech
model:
  name: lmsys/vicuna-7b-v1.5
  encoder: microsoft/wavlm-large
  projector: linear
data:
  train: {hub: openslr/librispeech_asr, subset: all, split: train.clean.100+train.clean.360+train.other.500}
  validation: {hub: openslr/librispeech_asr, subset: all, split: validation.other}
train:
  batch_size: 4
  steps: 100000
optimizer:
  lr: 1e-4
  warmup: 1000
  schedule: linear
eval:
  every: 1000
  beams: 4
  max_new_tokens: 200
parallel:
  zero: 3
