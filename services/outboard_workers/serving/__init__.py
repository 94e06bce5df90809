"""Published models, served by the Open Inference Protocol on every worker."""
