"""Follows, during capture, the state that lives outside tensor memory."""
