"""The datasets that cards describe: their downloads, file formats and protocols."""
