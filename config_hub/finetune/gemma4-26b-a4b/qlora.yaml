checkpoint_dir: google/gemma-4-26B-A4B-it
out_dir: out/finetune/gemma4-26b-a4b-qlora
quantize: nf4
lora_r: 4  # Each of the 3,840 experts has adapters of its own.
