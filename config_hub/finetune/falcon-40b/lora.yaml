# For two GPUs of 80 GB.
checkpoint_dir: tiiuae/falcon-40b
out_dir: out/finetune/falcon-40b
devices: 2
