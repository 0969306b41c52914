"""Each command is one module, whose docstring is its `--help`.

A command has `add_arguments`, which declares its flags, and `run`, which returns its exit status.
Heavy imports wait inside `run`, so that `--help` is instant.
"""
