defaults:
  - /model/hf@_here_
