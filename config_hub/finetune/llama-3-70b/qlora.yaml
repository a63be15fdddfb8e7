# Gated: accept its terms on the hub first. For two GPUs of 24 GB.
checkpoint_dir: meta-llama/Meta-Llama-3-70B-Instruct
out_dir: out/finetune/llama-3-70b-qlora
quantize: nf4
devices: 2
train:
  max_seq_length: 1024
