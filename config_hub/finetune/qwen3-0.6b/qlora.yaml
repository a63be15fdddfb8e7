# For data whose answers hold no reasoning.
checkpoint_dir: Qwen/Qwen3-0.6B
out_dir: out/finetune/qwen3-0.6b-qlora
quantize: nf4
data:
  template_kwargs:
    enable_thinking: false
