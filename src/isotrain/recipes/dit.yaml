# Train DiT-S/8 on pixels with IDDPM, as the first Open-Sora did, on a GPU. Set data.train to clips and captions.
task: video
model:
  type: DiT-S/8
  text_encoder: openai/clip-vit-base-patch32
  diffusion: {objective: iddpm}
data:
  buckets:
    - {size: 240p, frames: [1, 8, 16]}
    - {size: 128, frames: [1, 8, 16]}
train:
  batch_size: 4
  epochs: 10
  precision: fp16
  ema: 0.9999
optimizer: {lr: 1e-4, schedule: cosine, clip: null}
eval: {sampler_steps: 250, guidance: 4}
parallel: {zero: 2}
