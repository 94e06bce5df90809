"""A loaded model, and its inputs."""
