"""With a Megatron-LM or torchtitan command, a trace runs the user's own script on a fake GPU."""
