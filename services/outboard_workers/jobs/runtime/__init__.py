"""The part of jobs that runs in their processes."""
