"""Divide decoded images among sites, and into training, validation and test splits."""
