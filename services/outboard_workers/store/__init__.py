"""What outlives a worker: a folder or a bucket that all its replicas share.

Only a front may import this. It holds the credentials, and obstore hangs in a forked child.
"""
