"""Project what a trace or a slice reports onto the whole job."""
