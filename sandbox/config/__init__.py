"""Settings, options, and the small files in which users give them."""
