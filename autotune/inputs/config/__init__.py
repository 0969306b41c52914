"""Command-line settings and Hydra configs are read here into a `Request`.

`request` is the entry point. It parses the words (`overrides`), merges them with the presets into
one config of plain data (`compose`), and builds the request from that config's sections
(`assemble`). `saved_config` goes the other way. A section has a module of its own, such as `jobs`.
"""
