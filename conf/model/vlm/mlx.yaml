defaults:
  - /model/mlx@_here_
