"""Requests to hosts, and downloads that resume."""
