checkpoint_dir: LiquidAI/LFM3-1.7B
out_dir: out/finetune/lfm3-1.7b
