# Gated: accept its terms on the hub first.
checkpoint_dir: google/gemma-2-2b-it
out_dir: out/finetune/gemma2-2b-qlora
quantize: nf4
