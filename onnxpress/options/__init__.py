"""The definitions of the options, shared by the command line and by configuration files."""
