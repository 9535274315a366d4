"""Every use of the private parts of Flower and Ray. `tests/_flower/` checks each assumption."""
