"""What every offline page is built on: one file, one look, links, Back and the keyboard."""
