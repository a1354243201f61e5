# @package _global_
reducer: null
