"""This folder holds all that is specific to Megatron-LM and Megatron Core."""
