# Train STDiT3-XL/2 as Open-Sora 1.2 did, on GPUs. Set data.train to a table of path and text.
task: video
model:
  type: STDiT3-XL/2
  overrides: {freeze_y_embedder: true}
  # Open-Sora's own autoencoder is no class of diffusers. This one has its strides: 4 in time and 8 in space.
  compressor: {type: vae, name: Wan-AI/Wan2.1-T2V-1.3B-Diffusers}
  text_encoder: DeepFloyd/t5-v1_1-xxl
  diffusion:
    timesteps: logit-normal
    transform: true
    frame_masks:
      random: 0.05
      image_head: 0.05
      image_tail: 0.025
      image_head_tail: 0.025
      image_random: 0.025
      interpolate: 0.005
      quarter_head: 0.005
      quarter_tail: 0.005
      quarter_head_tail: 0.005
      quarter_random: 0.005
data:
  fps: 24
  max_length: 300
  buckets:
    - {size: 240p, frames: 1, probability: 0.3}
    - {size: 240p, frames: 49, probability: 0.4}
    - {size: 240p, frames: 101, probability: 0.4, offered: 0.33}
    - {size: 144p, frames: [1, 49]}
    - {size: 144p, frames: 101, offered: 0.33}
train:
  batch_size: 256
  steps: 30000
  precision: bf16
  ema: 0.99
optimizer: {lr: 1e-4, eps: 1e-15, warmup: 1000, schedule: constant, clip: 1.0}
eval: {every: 1000, sampler_steps: 30, guidance: 7}
parallel: {zero: 2}
memory: {recompute: true}
