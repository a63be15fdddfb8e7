# Gated: accept its terms on the hub first.
checkpoint_dir: meta-llama/Llama-3.1-8B-Instruct
out_dir: out/finetune/llama-3.1-8b-qlora
quantize: nf4
