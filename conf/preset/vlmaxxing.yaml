# @package _global_
preset:
  name: vlmaxxing
  source: jfbastien/VLMaxxing, scripts/run_benchmark_track_a.py
  sets: &sets
    benchmark: {protocol: vlmaxxing}
    model: {input: images}
    frame_count: 8
    fit: letterbox
    max_tokens: 32
  expects:
    benchmark: [tomato, mvbench, videomme]
    model: [qwen2_5_vl]
    frame_size: [560]  # that family's default, and a size that others cannot take
    cache_mode: [dense, identity, default]
  unmatched:
    - Its scores come from 4-bit weights under MLX.

<<: *sets
