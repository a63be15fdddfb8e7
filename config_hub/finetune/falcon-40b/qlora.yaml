checkpoint_dir: tiiuae/falcon-40b
out_dir: out/finetune/falcon-40b-qlora
quantize: nf4
