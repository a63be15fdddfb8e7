# Gated: accept its terms on the hub first.
checkpoint_dir: google/gemma-3-12b-it
out_dir: out/finetune/gemma3-12b-qlora
quantize: nf4
