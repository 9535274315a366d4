"""All that travels between the server and a site: typed requests, replies and errors."""

# Raise it whenever a field is added, removed or changes its meaning.
VERSION = 7
