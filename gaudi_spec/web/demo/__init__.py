"""A page that shows plain and assisted decoding side by side."""
