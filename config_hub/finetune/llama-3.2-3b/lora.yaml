# Gated: accept its terms on the hub first.
checkpoint_dir: meta-llama/Llama-3.2-3B-Instruct
out_dir: out/finetune/llama-3.2-3b
