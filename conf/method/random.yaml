# @package _global_
defaults:
  - override /reducer: random

reducer:
  keep_share: ${budget}
