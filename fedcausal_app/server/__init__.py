"""The server: the round loop, the registry of sites, and checks on what they send."""
