"""Training a recorded step again, and comparing the result with the record.

It may import every group.
"""
