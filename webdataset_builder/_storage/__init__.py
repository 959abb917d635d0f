"""URL to bytes: local maps, remote streams that reconnect, compression."""
