# Gemini's benchmark: OPT-1.3B on random tokens, at stage 3 with offload and recomputation, under a cap.
# For another size, change the overrides, or add: model.name=facebook/opt-13b model.pretrained=false model.overrides={}
task: text
model:
  type: opt
  overrides:
    hidden_size: 2048
    word_embed_proj_dim: 2048
    ffn_dim: 8192
    num_hidden_layers: 24
    num_attention_heads: 32
    vocab_size: 50272
data:
  train: {random_tokens: 1024}
train:
  batch_size: 8  # Gemini's 8 are for each GPU; ours are for all
  steps: 20
optimizer: {lr: 5e-5, schedule: constant, clip: null}
checkpoint: {enabled: false}
parallel: {zero: 3}
memory: {cap: 8GiB, offload: auto, recompute: true}
