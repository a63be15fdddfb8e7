checkpoint_dir: EleutherAI/pythia-6.9b
out_dir: out/finetune/pythia-6.9b-qlora
quantize: nf4
