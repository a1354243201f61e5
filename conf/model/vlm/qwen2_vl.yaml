defaults:
  - /model/qwen2_vl@_here_
