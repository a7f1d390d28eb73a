"""The command line and its config file."""
