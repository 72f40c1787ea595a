"""A run's set-up, its loop of steps, checkpoints, reports and plots.

It may import every group.
"""
