checkpoint_dir: HuggingFaceTB/SmolLM2-1.7B-Instruct
out_dir: out/finetune/smollm2-1.7b-qlora
quantize: nf4
