"""Starting ranks, and spreading a model over them."""
