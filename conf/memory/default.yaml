# @package recipe
# No, selective and full recompute.
recompute: [none, selective, full]
