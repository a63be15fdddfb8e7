# For data whose answers hold no reasoning.
checkpoint_dir: HuggingFaceTB/SmolLM3-3B
out_dir: out/finetune/smollm3-3b-qlora
quantize: nf4
data:
  template_kwargs:
    enable_thinking: false
