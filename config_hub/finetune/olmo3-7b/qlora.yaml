checkpoint_dir: allenai/Olmo-3-7B-Instruct
out_dir: out/finetune/olmo3-7b-qlora
quantize: nf4
