"""The command line: the only part that prints.

Each verb is a module with `add_arguments(parser)` and `execute(arguments)`. It imports the library
inside `execute`, so that `--help` loads nothing heavy.
"""
