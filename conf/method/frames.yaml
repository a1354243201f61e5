# @package _global_
cache_mode: dense
frame_share: ${budget}
