# Gated: accept its terms on the hub first.
checkpoint_dir: meta-llama/Llama-2-7b-hf
out_dir: out/finetune/llama-2-7b
