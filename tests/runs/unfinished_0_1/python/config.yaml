benchmark:
  _target_: vlmx.benchmarks.custom.Custom
  path: q.jsonl
  encoding: null
model:
  _target_: plug_in.Letter
  letter: null
  device: cpu
planner: null
frame_count: 8
frame_size: null
max_tokens: 32
answer_mode: generation
cache_mode: dense
dense_reference: true
control: none
oracle_margin_s: 60.0
seed: 0
feature_replay: true
feature_cache_dir: outputs/cache
feature_cache_max_gb: 50.0
decode_timeout_s: 120.0
manifest: my_holdout_v1
groups: null
per_group: null
limit: null
shard:
  index: 0
  count: 1
