checkpoint_dir: Qwen/Qwen3-Next-80B-A3B-Instruct
out_dir: out/finetune/qwen3-next-80b-a3b-qlora
quantize: nf4
lora_mlp: false  # Otherwise each of the 24,576 experts has adapters of its own.
