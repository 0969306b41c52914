"""These types hold what is read from `job.dataset`."""


class DatasetLengths:
    """These are the lengths of a dataset's examples."""
