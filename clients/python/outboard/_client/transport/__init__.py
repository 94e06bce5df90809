"""How a call reaches a worker: connections, leases, deadlines and transfers."""
