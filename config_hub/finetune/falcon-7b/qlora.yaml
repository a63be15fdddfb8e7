checkpoint_dir: tiiuae/falcon-7b
out_dir: out/finetune/falcon-7b-qlora
quantize: nf4
