"""One function per command. The command line and the Python API both call these."""
