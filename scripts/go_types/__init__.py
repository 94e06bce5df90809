"""Writes the Go library's option structs, results and enums from the protos."""
