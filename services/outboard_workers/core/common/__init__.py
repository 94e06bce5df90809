"""What the front and the runtime processes both use."""
