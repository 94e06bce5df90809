"""Builds a SavedModel from an ONNX graph, with its images channels-last inside."""
