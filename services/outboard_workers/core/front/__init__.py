"""The process that clients talk to: access, leases and retries. It relays requests unparsed."""
