"""Command-line settings and Hydra configs are read here into a `Request`.

`request` is the entry point. It parses the words (`overrides`), composes them with the presets
into one plain config (`compose`), and builds the request from that config's sections (`assemble`).
`saved_config` goes the other way.
"""
