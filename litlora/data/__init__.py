"""Files to rows to conversations to masked tokens to batches."""
