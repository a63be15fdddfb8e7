checkpoint_dir: google/gemma-4-31B-it
out_dir: out/finetune/gemma4-31b-qlora
quantize: nf4
