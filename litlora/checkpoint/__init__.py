"""Hugging Face folders in, PEFT adapters out."""
