# @package _global_
# A small model on two CPU ranks, with too little memory for the largest micro-batches.
defaults:
  - override /model: tiny
  - override /cluster: cpu

job:
  seq_len: 64

cluster:
  memory: 96MiB

trainer:
  steps: 7
