"""The parts of the client that every worker shares. ``outboard`` exports what is public."""
