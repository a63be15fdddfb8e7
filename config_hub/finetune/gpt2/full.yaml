# Every weight of the published GPT-2 124M.
checkpoint_dir: openai-community/gpt2
method: full
out_dir: out/finetune/gpt2-full
optimizer:
  lr: 5.0e-5
