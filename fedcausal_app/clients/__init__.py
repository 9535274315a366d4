"""The site's runtime: its device, its private state, and the one training loop."""
