# Gated: accept its terms on the hub first. For two GPUs of 48 GB.
checkpoint_dir: meta-llama/Meta-Llama-3-70B-Instruct
out_dir: out/finetune/llama-3-70b-qlora
quantize: nf4
devices: 2
