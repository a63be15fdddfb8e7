# For two GPUs of 80 GB.
checkpoint_dir: mistralai/Mixtral-8x7B-Instruct-v0.1
out_dir: out/finetune/mixtral-8x7b
devices: 2
