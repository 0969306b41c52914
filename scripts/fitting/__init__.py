"""What fit_priors.py and the accuracy benchmark share."""
