# Gated: accept its terms on the hub first.
checkpoint_dir: google/gemma-2b
out_dir: out/finetune/gemma-2b-qlora
quantize: nf4
