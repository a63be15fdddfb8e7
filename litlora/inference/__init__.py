"""Running a trained model: placing it on devices, answering prompts and scoring."""
