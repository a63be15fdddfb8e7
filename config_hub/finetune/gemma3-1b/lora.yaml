# Gated: accept its terms on the hub first.
checkpoint_dir: google/gemma-3-1b-it
out_dir: out/finetune/gemma3-1b
