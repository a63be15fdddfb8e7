"""What each rank does: set up, update, validate, save and report."""
