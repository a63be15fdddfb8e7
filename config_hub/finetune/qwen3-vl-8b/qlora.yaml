checkpoint_dir: Qwen/Qwen3-VL-8B-Instruct
out_dir: out/finetune/qwen3-vl-8b-qlora
quantize: nf4
