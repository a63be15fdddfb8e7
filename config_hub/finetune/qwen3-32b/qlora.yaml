# For data whose answers hold no reasoning.
checkpoint_dir: Qwen/Qwen3-32B
out_dir: out/finetune/qwen3-32b-qlora
quantize: nf4
data:
  template_kwargs:
    enable_thinking: false
