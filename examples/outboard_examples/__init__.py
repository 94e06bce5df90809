"""What ``outboard demo`` runs. Each module also reads as an example of the client."""
