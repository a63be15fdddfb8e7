"""Each fast path's check: it is compared with its reference on a few random tokens, in the model's own shapes."""
