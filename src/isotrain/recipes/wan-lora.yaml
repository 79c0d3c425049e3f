# A LoRA on Wan 2.1 1.3B at 480p, for one GPU of 24 GiB. Set data.train to clips and captions.
task: video
model:
  name: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
  lora: {rank: 32, alpha: 32}
data:
  buckets:
    - {size: 480p, frames: [1, 17, 33, 49, 81]}
  windows: 2
train:
  batch_size: 1
  steps: 2000
optimizer: {lr: 1e-4, schedule: constant, warmup: 100}
eval: {every: 500, samples: 1, sampler_steps: 50, guidance: 5}
