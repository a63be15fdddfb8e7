checkpoint_dir: LiquidAI/LFM2-1.2B
out_dir: out/finetune/lfm2-1.2b
