# Sharded over four GPUs, each of which holds 3.4 GiB of the weights.
checkpoint_dir: mistralai/Mistral-7B-Instruct-v0.3
out_dir: out/finetune/mistral-7b
devices: 4
wrap_policy: frozen_linear
grad_checkpoint: true
