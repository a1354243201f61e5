defaults:
  - base
  - _self_
  - logger: null

runs: ???  # sweep folders, run folders, or result files of VLMaxxing's or lmms-eval's
output_dir: null  # null is report/ inside the first sweep folder, or else the first run folder
max_examples: 100  # items shown one by one, of all kinds together; unparsed ones have first call on half
thumbnail_budget_s: 60  # no more videos are opened after this long spent decoding

# Where the report is attached to each sweep. Null is where its runs were logged; logger=none attaches nothing.
logger:
  tracking_uri: null
  experiment: null
