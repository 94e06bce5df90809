"""Writes the Java library's options and records from the protos, so that neither can drift."""
