"""A model as a stack of blocks, the passes over it, and its split into pipeline stages.

It imports only the standard library, since the trainers use it too.
"""
