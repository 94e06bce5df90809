"""Published models against other model servers."""
