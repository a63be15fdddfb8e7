checkpoint_dir: microsoft/phi-2
out_dir: out/finetune/phi-2-qlora
quantize: nf4
