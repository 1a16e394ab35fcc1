"""A worker's leases, and the live sandboxes that it keeps under them."""
