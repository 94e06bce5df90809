"""The operations of outboard.caffe.v1, one module for each service."""
