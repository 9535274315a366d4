"""From a file's bytes to an upright 8-bit picture, whatever its format and depth."""
