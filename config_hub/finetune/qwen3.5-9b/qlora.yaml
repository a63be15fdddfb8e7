# For data whose answers hold no reasoning.
checkpoint_dir: Qwen/Qwen3.5-9B
out_dir: out/finetune/qwen3.5-9b-qlora
quantize: nf4
data:
  template_kwargs:
    enable_thinking: false
