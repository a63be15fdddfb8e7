checkpoint_dir: allenai/OLMo-2-1124-7B-Instruct
out_dir: out/finetune/olmo2-7b
