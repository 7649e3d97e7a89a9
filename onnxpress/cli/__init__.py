"""The command line and its console output."""
