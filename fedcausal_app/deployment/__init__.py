"""A federation on real machines: its files, its services, and checks on both."""

# Those of the apps that this package submits. A site takes any others for foreign code.
COMPONENTS = {
    "serverapp": "fedcausal_app.server_app:app",
    "clientapp": "fedcausal_app.client_app:app",
}
