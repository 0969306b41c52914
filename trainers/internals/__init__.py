"""Every private or version-dependent torch API that the trainers use is wrapped here.

Tests pin the behaviour of each, so this is the place to look when a new release of torch breaks
something.
"""
