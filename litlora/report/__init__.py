"""A run as HTML: the page that it leaves, and its display in a notebook."""
