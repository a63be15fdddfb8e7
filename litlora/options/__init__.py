"""The typed options behind flags, recipes and Python arguments."""
