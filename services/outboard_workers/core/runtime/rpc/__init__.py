"""The operations of outboard.v1, which every worker serves."""
