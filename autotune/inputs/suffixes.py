"""These suffixes, in lower case, tell what kind of file a word of the user's command names."""

SHELL_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm", ".sub")
CODE_SUFFIXES = (".py", *SHELL_SUFFIXES)
PROGRAM_SUFFIXES = (".py", ".sh", ".bash")
"""Only these mark the program. The others may end a value, as in --hostfile hosts.slurm."""

YAML_SUFFIXES = (".yaml", ".yml")
TRAINER_CONFIG_SUFFIXES = (*YAML_SUFFIXES, ".json")
"""The tools that are built on the Hugging Face Trainer take their settings from these."""
READABLE_CONFIG_SUFFIXES = (*TRAINER_CONFIG_SUFFIXES, ".toml")
"""autotune can read the keys of these."""
CONFIG_SUFFIXES = (*READABLE_CONFIG_SUFFIXES, ".jsonnet", ".ini", ".cfg", ".conf", ".gin", ".env")
