"""The main job from end to end, on a small network that needs no download."""
