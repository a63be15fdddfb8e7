checkpoint_dir: TinyLlama/TinyLlama-1.1B-Chat-v1.0
out_dir: out/finetune/tiny-llama-qlora
quantize: nf4
