# @package _global_
# Your own command, run once for each trial. Its log gives the step time and the memory.
defaults:
  - full@trainer
  - override /framework: generic
  - _self_

trainer:
  kind: command
  command: null
  pattern: null
