"""From what a trace or a slice reports to the figures of the whole job."""
