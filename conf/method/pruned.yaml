# @package _global_
cache_mode: pruned
planner:
  fresh_share: ${budget}
