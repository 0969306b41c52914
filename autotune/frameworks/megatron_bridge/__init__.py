"""This folder holds all that is specific to Megatron Bridge, which configures Megatron Core."""
