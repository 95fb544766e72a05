"""The web page and the overlay: their files, and the WebSockets behind them."""
