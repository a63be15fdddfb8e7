"""The operations that take the time, each as a plain reference beside its fast version."""
