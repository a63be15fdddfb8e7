# For data whose answers hold no reasoning.
checkpoint_dir: Qwen/Qwen3-32B
out_dir: out/finetune/qwen3-32b
data:
  template_kwargs:
    enable_thinking: false
