"""The command-line verbs. Each verb's module defines `add_arguments(parser)` and `run_command(arguments)`."""
