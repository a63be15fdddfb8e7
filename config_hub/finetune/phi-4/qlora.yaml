checkpoint_dir: microsoft/phi-4
out_dir: out/finetune/phi-4-qlora
quantize: nf4
