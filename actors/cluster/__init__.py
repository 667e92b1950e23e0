"""Distributes runs and teacher labeling over an existing Ray cluster. Its nodes need SpeedRun, but no shared disk."""
