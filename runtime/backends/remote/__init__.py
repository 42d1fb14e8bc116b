"""The `remote` device, and the server behind it.

On the client, `backend` makes requests in a `session`, over a `link`. `live` keeps the server's
copies of live tensors current, and `store` leaves a loaded program's tensors there. On the other
side, `server` gives each connection a `worker` process of its own, and a `relay` of `messages`.
"""
