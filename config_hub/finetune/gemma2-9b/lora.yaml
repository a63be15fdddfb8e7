# Gated: accept its terms on the hub first.
checkpoint_dir: google/gemma-2-9b-it
out_dir: out/finetune/gemma2-9b
