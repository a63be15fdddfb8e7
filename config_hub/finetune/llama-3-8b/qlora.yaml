# Gated: accept its terms on the hub first.
checkpoint_dir: meta-llama/Meta-Llama-3-8B-Instruct
out_dir: out/finetune/llama-3-8b-qlora
quantize: nf4
