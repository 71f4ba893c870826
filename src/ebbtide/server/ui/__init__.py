"""The web page at `/`: its files, in `static/`, and the routes that send them."""
