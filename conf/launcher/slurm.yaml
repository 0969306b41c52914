# Each trial is a job in Slurm's queue, submitted from a login node.
kind: slurm
