"""How a quantised frozen weight is held in memory, and quantising while loading."""
