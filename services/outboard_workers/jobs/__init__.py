"""Jobs: work that lives in the store under a name, and that any replica may take up.

This knows of records, members and processes. What a job computes is its worker's business.
"""
