"""Caffe's messages as data: their three formats, unknown fields, edits and upgrades."""
