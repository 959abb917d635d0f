"""URL to bytes: local files, downloads that resume, caches, compression."""
