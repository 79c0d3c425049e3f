# Teach a small DiT to make clips of coloured shapes in motion, on a laptop.
task: video
model:
  type: DiT-S/4
  overrides: {hidden_size: 128, depth: 4, num_heads: 4, mlp_ratio: 2, learn_sigma: false}
  text_encoder: google-t5/t5-small
  diffusion:
    # Where a shape is and where it goes are decided at the highest noise, so most draws go there.
    timesteps: logit-normal
    loc: 1.2
    scale: 1.4
    frame_masks: {image_head: 0.1}
data:
  train: {shapes: 1024}
  validation: {shapes: 64}
  buckets: [{size: 24x24, frames: 4}]
train:
  batch_size: 16
  steps: 1600
  ema: 0.99
optimizer:
  lr: 2e-3
  betas: [0.9, 0.95]
  warmup: 50
eval:
  every: 400
  samples: 4
  sampler_steps: 30
  guidance: 3
runtime:
  micro_batch_tokens: 2304
