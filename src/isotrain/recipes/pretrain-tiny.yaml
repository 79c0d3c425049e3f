# Pretrain a small Llama from nothing on a laptop's CPU, on children's stories.
# It reads bytes, so it needs no tokenizer. For text of your own, add: data.train=book.txt
task: text
model:
  type: llama
  overrides: {hidden_size: 128, intermediate_size: 384, num_hidden_layers: 4, num_attention_heads: 4}
data:
  train: {hub: roneneldan/TinyStories, split: "train[:20000]"}
  holdout: 0.01
  max_length: 256
train:
  batch_size: 8
  tokens: 2e6
optimizer:
  name: muon
  lr: 4e-3
  weight_decay: 0.1
  betas: [0.9, 0.95]
  schedule: wsd
  warmup: 0.03
  decay: 0.2
eval: {samples: 1, max_new_tokens: 200}
