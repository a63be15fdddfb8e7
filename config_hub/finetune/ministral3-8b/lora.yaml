# Its weights are published in FP8, and stay so.
checkpoint_dir: mistralai/Ministral-3-8B-Instruct-2512
out_dir: out/finetune/ministral3-8b
