checkpoint_dir: microsoft/Phi-4-mini-instruct
out_dir: out/finetune/phi-4-mini
