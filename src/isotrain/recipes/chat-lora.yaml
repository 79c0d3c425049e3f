# LoRA on conversations, with the loss on the assistant's turns.
# For your own data, set data.train to a file with rows of {"messages": [{"role": ..., "content": ...}, ...]}.
task: text
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32, dropout: 0.05}
data:
  train: {hub: HuggingFaceTB/smoltalk, subset: everyday-conversations, split: train}
  max_length: 1024
train:
  batch_size: 8
  epochs: 1
optimizer:
  lr: 3e-4
  warmup: 5
eval:
  samples: 2
  max_new_tokens: 128
