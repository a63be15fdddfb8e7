checkpoint_dir: openai/gpt-oss-20b
out_dir: out/finetune/gpt-oss-20b
lora_mlp: false  # The experts stay in MXFP4, as published, and only attention is adapted.
