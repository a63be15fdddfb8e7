# For data whose answers hold no reasoning.
checkpoint_dir: Qwen/Qwen3.5-27B
out_dir: out/finetune/qwen3.5-27b-qlora
quantize: nf4
data:
  template_kwargs:
    enable_thinking: false
