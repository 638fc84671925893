"""The tools that look into models and change them."""
