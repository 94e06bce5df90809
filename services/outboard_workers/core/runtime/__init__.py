"""The processes that hold a framework: the fork server, and its child for each lease."""
