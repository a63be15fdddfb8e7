checkpoint_dir: Qwen/Qwen2.5-1.5B-Instruct
out_dir: out/finetune/qwen2.5-1.5b-qlora
quantize: nf4
