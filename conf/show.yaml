defaults:
  - base
  - _self_

runs: ???  # runs or sweeps; what they share is printed once
item: ???  # its id
output: null  # a .png file; null writes it into the run's folder
frames: null  # draw only these, counted from 0, as in [40,41]
marks: true  # false leaves reused and dropped blocks unmarked
