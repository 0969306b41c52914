# @package _global_
# Your own launcher, once a trial. Its log gives the step time and the memory.
defaults:
  - full@trainer
  - override /framework: generic
  - _self_

trainer:
  kind: command
  command: null
  pattern: null
