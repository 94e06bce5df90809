"""The data that jobs train on: parsed in a runtime process, and kept in the store by content."""
