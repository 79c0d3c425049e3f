# Fine-tune Open-Sora 1.2's released weights, on GPUs. Set data.train to a table of path and text.
# To train from nothing instead, add: model.pretrained=false optimizer.lr=1e-4 train.batch_size=256 train.steps=30000
task: video
model:
  name: hpcai-tech/OpenSora-STDiT-v3
  overrides: {freeze_y_embedder: true}
  compressor: {type: vae, name: hpcai-tech/OpenSora-VAE-v1.2}
  text_encoder: DeepFloyd/t5-v1_1-xxl
  captions: {clean: true, aesthetic_score: 6.5}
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
    - {size: 240p, frames: 51, probability: 0.4}
    - {size: 240p, frames: 102, probability: 0.4, offered: 0.33}
    - {size: 144p, frames: [1, 51]}
    - {size: 144p, frames: 102, offered: 0.33}
train:
  batch_size: 32
  steps: 3000
  precision: bf16
  ema: 0.99
optimizer: {lr: 2e-5, eps: 1e-15, warmup: 100, schedule: constant, clip: 1.0}
eval: {every: 500, sampler_steps: 30, guidance: 7}
parallel: {zero: 2}
memory: {recompute: true}
