"""Curves, tables over seeds and the viewer, all from what a run folder holds.

It may import the groups up to `rollout`.
"""
