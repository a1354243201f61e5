# @package _global_
preset:
  name: extremewhen_paper
  source: naver-ai/ExtremeWhenbench, evaluation/eval_qwen35_vllm.py
  sets: &sets
    benchmark: {protocol: official}
    model: {input: video, transport: url, thinking: false}
    frame_count: 768
    max_tokens: 128
  expects:
    benchmark: [extremewhen]
    model: [qwen3_5]
    fit: [native]  # the server sizes the frames

<<: *sets
