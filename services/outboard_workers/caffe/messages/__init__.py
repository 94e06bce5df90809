"""Caffe's messages as data: their three formats, unknown fields and upgrades."""
