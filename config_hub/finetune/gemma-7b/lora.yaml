# Gated: accept its terms on the hub first.
checkpoint_dir: google/gemma-7b
out_dir: out/finetune/gemma-7b
