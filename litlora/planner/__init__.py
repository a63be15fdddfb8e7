"""The memory estimate, and the value of every `auto`."""
