# The baseline, then the recipes predicted to fit, fastest first.
trials: 8
min_fit_probability: 0.5
concurrency: null
