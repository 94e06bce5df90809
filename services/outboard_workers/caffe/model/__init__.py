"""A net as Caffe builds it, from its files and back to them."""
