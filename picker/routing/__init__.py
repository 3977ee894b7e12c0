"""Filters, scorers and the policies made of them."""
