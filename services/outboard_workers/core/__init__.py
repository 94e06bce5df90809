"""What all workers share.

``front`` speaks gRPC and never imports a framework. ``runtime`` runs in the processes that do.
The modules beside them are used by both.
"""
