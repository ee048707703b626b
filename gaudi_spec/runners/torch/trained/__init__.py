"""Trained drafters on the torch runner. models/trained/spec.py has their maths."""
