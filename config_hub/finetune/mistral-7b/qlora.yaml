checkpoint_dir: mistralai/Mistral-7B-Instruct-v0.3
out_dir: out/finetune/mistral-7b-qlora
quantize: nf4
