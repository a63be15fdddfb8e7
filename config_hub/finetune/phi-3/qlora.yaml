checkpoint_dir: microsoft/Phi-3-mini-4k-instruct
out_dir: out/finetune/phi-3-qlora
quantize: nf4
