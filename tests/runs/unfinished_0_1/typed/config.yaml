data_dir: data/benchmarks
manifest: my_holdout_v1.toml
groups: null
per_group: null
limit: null
shard:
  index: 0
  count: 1
cache_mode: dense
dense_reference: true
frame_count: 8
frame_size: null
max_tokens: 32
answer_mode: generation
control: none
oracle_margin_s: 60
seed: 0
feature_replay: true
feature_cache_dir: outputs/cache
feature_cache_max_gb: 50
output_dir: typed
chunk_size: 1
stop_file: stop
max_error_streak: 20
decode_timeout_s: 120
allow_dirty: false
allow_missing: false
allow_holdout_sweep: false
benchmark:
  _target_: vlmx.benchmarks.custom.Custom
  path: q.jsonl
  encoding: null
planner:
  _target_: vlmx.reuse.planner.BlockPlanner
  statistic: mean
  static_threshold: 3.0
  shifted_threshold: 8.0
  reuse_classes:
  - static
  - shifted
  max_age: null
  sticky_window: null
  refresh_interval: 0
  reference: previous
  top_k: 16
  pixel_change_threshold: 8.0
logger: null
model:
  _target_: plug_in.Letter
  letter: B
  device: cuda
