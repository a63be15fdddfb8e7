checkpoint_dir: mistralai/Mixtral-8x7B-Instruct-v0.1
out_dir: out/finetune/mixtral-8x7b-qlora
quantize: nf4
