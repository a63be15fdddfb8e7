# For data whose answers hold no reasoning.
checkpoint_dir: Qwen/Qwen3-30B-A3B
out_dir: out/finetune/qwen3-30b-a3b
data:
  template_kwargs:
    enable_thinking: false
