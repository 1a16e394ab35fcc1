"""The console. The server draws each view as HTML, and a script acts through the HTTP API."""
