"""All that travels between the server and a site: typed requests, replies and errors."""

# Raise it whenever a field is added, removed or changes its meaning. Release 0.1 spoke version 1.
VERSION = 4
