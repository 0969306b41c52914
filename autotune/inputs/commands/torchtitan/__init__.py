"""Read and edit a command that runs torchtitan, with a TOML file or with a config function."""
