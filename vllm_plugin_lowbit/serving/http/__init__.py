"""Middleware for the server of a model that lowbit runs."""
