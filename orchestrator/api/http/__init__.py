"""`Api` over HTTP: the routes and the frames that both ends know, and the client's end."""
