"""Models that run in this process, through mlx-vlm."""
