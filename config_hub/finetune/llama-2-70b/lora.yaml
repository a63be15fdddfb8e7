# Gated: accept its terms on the hub first. For two GPUs of 80 GB.
checkpoint_dir: meta-llama/Llama-2-70b-hf
out_dir: out/finetune/llama-2-70b
devices: 2
