# For data whose answers hold no reasoning.
checkpoint_dir: Qwen/Qwen3-4B
out_dir: out/finetune/qwen3-4b-qlora
quantize: nf4
data:
  template_kwargs:
    enable_thinking: false
