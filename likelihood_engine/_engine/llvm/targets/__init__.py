"""The machines that a loop runs on, and XLA's interface for calling it."""
