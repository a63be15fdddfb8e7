# For data whose answers hold no reasoning.
checkpoint_dir: Qwen/Qwen3.5-35B-A3B
out_dir: out/finetune/qwen3.5-35b-a3b-qlora
quantize: nf4
lora_r: 4  # Each of the 10,240 experts has adapters of its own.
data:
  template_kwargs:
    enable_thinking: false
