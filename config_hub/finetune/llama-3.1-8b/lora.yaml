# Gated: accept its terms on the hub first. The weights take 15 GiB.
checkpoint_dir: meta-llama/Llama-3.1-8B-Instruct
out_dir: out/finetune/llama-3.1-8b
train:
  max_seq_length: 8192
