"""Users' images and sound. Nothing is decoded until it is asked for."""
