"""Everything that comes from outside is read here, into typed objects or a clear error.

`config` reads settings, `huggingface` a model's config.json, `tables` CSV files of runs, and
`machine` the hardware and software at hand. The modules beside them serve all four.
"""
