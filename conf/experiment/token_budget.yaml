# @package _global_
# Four ways to spend the same share of the visual tokens, each timed as if it ran alone.
timed: true

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      budget: 0.25,0.375,0.5
      method: pruned,evs,random,frames
