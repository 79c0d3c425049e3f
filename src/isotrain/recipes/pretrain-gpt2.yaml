# Pretrain a model of GPT-2's size on 10 billion tokens of FineWeb-Edu, on GPUs.
# First run `isotrain prepare pretrain-gpt2`, which needs no GPU. The data takes about 30 GB, and its tokens 20 GB.
task: text
model:
  name: openai-community/gpt2
  pretrained: false       # only its shape and its tokenizer
  overrides: {embd_pdrop: 0.0, attn_pdrop: 0.0, resid_pdrop: 0.0}
data:
  train: {hub: HuggingFaceFW/fineweb-edu, subset: sample-10BT}
  holdout: 0.001          # about 10 million tokens
  max_length: 1024
  isolate_documents: true
train:
  batch_size: 512         # half a million tokens a step, over all GPUs
  tokens: 1e10
optimizer:
  name: muon
  lr: 2e-3
  weight_decay: 0.1
  betas: [0.9, 0.95]
  schedule: wsd
  warmup: 0.02
  decay: 0.2
  groups:
    - {match: [bias, "ln_*"], weight_decay: 0.0}
eval: {every: 500, samples: 2}
parallel: {zero: 0}       # the model is small enough for each GPU to hold all of it
