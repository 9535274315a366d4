"""A federation on real machines: its files, its services, and checks on both."""
