"""Which nodes a delegate takes, the subsets that follow, and why."""
