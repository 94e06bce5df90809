"""Published models over HTTP: another way in to the front, imported only with --http-listen."""
