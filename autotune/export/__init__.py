"""A recipe as the config and the launch command of the framework that will train it."""
