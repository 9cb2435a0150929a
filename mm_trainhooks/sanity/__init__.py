"""Checks for mistakes that crash nothing and cost accuracy."""
