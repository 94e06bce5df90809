"""The files that hold a model. Each becomes a SavedModel."""
