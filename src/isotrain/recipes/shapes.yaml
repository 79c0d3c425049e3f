# Teach a small STDiT3 to make clips of coloured shapes in motion, on a laptop.
task: video
model:
  type: STDiT3-T/2
  overrides: {patch_size: [1, 4, 4], input_sq_size: 24, model_max_length: 16, pred_sigma: false}
  text_encoder: google-t5/t5-small
  diffusion:
    timesteps: logit-normal
    loc: 0.5
    frame_masks: {image_head: 0.1}
data:
  train: {shapes: 1024}
  validation: {shapes: 64}
  buckets: [{size: 24x24, frames: 4}]
train:
  batch_size: 16
  steps: 1000
  ema: 0.99
optimizer:
  lr: 1.5e-3
  betas: [0.9, 0.95]
  warmup: 50
eval:
  every: 250
  samples: 4
  sampler_steps: 20
  guidance: 3
runtime:
  micro_batch_tokens: 2304
