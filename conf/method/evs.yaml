# @package _global_
defaults:
  - override /reducer: evs

reducer:
  keep_share: ${budget}
