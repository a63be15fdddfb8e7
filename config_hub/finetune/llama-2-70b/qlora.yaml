# Gated: accept its terms on the hub first. For two GPUs of 24 GB.
checkpoint_dir: meta-llama/Llama-2-70b-hf
out_dir: out/finetune/llama-2-70b-qlora
quantize: nf4
devices: 2
