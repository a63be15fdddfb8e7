"""What lets a run be continued: what identifies it, its stored state, and the folders that hold both."""
