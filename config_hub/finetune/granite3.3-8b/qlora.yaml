checkpoint_dir: ibm-granite/granite-3.3-8b-instruct
out_dir: out/finetune/granite3.3-8b-qlora
quantize: nf4
