"""This package holds everything that imports torch.

model.py has a plain decoder, and training.py applies a recipe's techniques to it in one visible
order. full.py, gate.py, proxies/ and calibration/ hold the trainers that workers run.
"""
