"""A run's set-up, its loop of steps, its checkpoints, each step's record, and its progress.

It may import every group but `replay`.
"""
