checkpoint_dir: EleutherAI/pythia-1.4b
out_dir: out/finetune/pythia-1.4b
