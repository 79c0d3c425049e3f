# GPT-2 on Reddit TL;DR summaries, with the settings of TorchRL's RLHF example.
# Unlike there, padding is never trained on, and each summary ends with a real EOS.
task: text
seed: 1337
model:
  name: openai-community/gpt2
  overrides: {embd_pdrop: 0.1, attn_pdrop: 0.1, resid_pdrop: 0.1}
data:
  train: {hub: CarperAI/openai_summarize_tldr, split: train}
  validation: {hub: CarperAI/openai_summarize_tldr, split: "valid[:2000]"}
  max_length: 550
  train_on_prompt: true   # as there; false puts the loss on the summary alone
train:
  batch_size: 32          # its 16, accumulated twice
  steps: 5000
optimizer:
  lr: 1e-5
  final_lr: 1e-6
  schedule: cosine
  weight_decay: 0.1
  betas: [0.9, 0.95]
  clip: 1.0
eval:
  every: 200
  samples: 2
