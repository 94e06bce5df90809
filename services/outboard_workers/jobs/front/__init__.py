"""The part of jobs that runs in the front, which alone reaches the store."""
