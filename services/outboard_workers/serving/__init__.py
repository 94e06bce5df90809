"""Published models, served by the Open Inference Protocol on every worker.

``errands`` runs in the models' own processes, and the rest in the front.
"""
