# Trials run on this machine, or on the Ray cluster that ray.address names.
kind: local
