# Tune SmolVLM-256M with LoRA on questions about pictures, on a laptop. Set data.train.
task: vision
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  # One tile and 64 tokens for each picture. Without this, up to 17 tiles show more detail.
  processor: {do_image_splitting: false}
  lora: {rank: 16}
train:
  batch_size: 4
  epochs: 5
optimizer:
  lr: 5e-4
  warmup: 0.1
eval:
  samples: 3
