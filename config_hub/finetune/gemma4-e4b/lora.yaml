checkpoint_dir: google/gemma-4-E4B-it
out_dir: out/finetune/gemma4-e4b
