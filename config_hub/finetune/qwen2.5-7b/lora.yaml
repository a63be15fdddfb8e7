checkpoint_dir: Qwen/Qwen2.5-7B-Instruct
out_dir: out/finetune/qwen2.5-7b
