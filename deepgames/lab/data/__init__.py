"""Data sets: reading, splitting and preparing them."""
