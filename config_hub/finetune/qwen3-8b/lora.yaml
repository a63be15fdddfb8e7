# For data whose answers hold no reasoning.
checkpoint_dir: Qwen/Qwen3-8B
out_dir: out/finetune/qwen3-8b
data:
  template_kwargs:
    enable_thinking: false
