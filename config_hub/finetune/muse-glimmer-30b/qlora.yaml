checkpoint_dir: meta-models/Muse-Glimmer-30B
out_dir: out/finetune/muse-glimmer-30b-qlora
quantize: nf4
